"""`Engine(capture=True)`: the whole step as a CUDA graph. Begin with capture.py."""
