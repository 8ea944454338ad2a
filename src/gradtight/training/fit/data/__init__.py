"""A loader's batches, from a position that a checkpoint can hold."""
