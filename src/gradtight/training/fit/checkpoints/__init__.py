"""The files of checkpoints: JSON and safetensors. Reading one needs no Engine, and runs no code from it."""
