"""Following a forward: its operations, its nested modules, and the terms of its loss."""
