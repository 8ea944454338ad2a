"""Turning a running program into the steps of a trace."""
