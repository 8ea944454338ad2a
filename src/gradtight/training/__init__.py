"""Training whose gradients are right by construction."""
