"""Where each gradient came from, and what became of it."""
