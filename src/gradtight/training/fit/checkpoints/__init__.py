"""Checkpoints as JSON and safetensors: loading one runs no code from it."""
