"""Watching a live program: hooks, call sites and names become events."""
