"""Starting a user's command with a watcher in each of its Python processes."""
