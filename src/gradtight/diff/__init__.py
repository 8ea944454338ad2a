"""Traces of training runs, and their comparison."""
