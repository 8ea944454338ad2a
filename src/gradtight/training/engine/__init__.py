"""The inside of an Engine: one batch, its parts and its shared forward, through the phases."""
