"""Where each gradient came from, and what became of it. What one rule alone needs is in that rule's folder."""
