"""Finding the first step at which two traces differ."""
