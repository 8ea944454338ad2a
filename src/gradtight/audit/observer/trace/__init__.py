"""A full trace: the forward is followed operation by operation, and each backward's graph is walked."""
