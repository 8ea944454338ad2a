"""The parts of `Engine.fit`."""
