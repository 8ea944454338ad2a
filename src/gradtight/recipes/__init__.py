"""Complete trainers, written against the public API alone."""
