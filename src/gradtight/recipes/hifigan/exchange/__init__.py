"""What comes from other tools and goes to them: weights, configs and spectrograms."""
