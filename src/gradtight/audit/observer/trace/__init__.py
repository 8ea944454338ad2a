"""A full trace: following a forward operation by operation, to see what its graph alone does not show."""
