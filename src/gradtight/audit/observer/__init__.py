"""Watching a live program, and telling its training as events."""
