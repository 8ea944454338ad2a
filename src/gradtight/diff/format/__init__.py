"""What a trace holds, and how it is stored."""
