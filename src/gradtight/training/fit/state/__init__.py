"""What a checkpoint holds of a running program, and whether one belongs to this run."""
