"""The `gradtight` command. Nothing here imports torch until a command needs it."""
