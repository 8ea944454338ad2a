"""The inside of an Updater: from losses to a window of gradients, and from there to a step."""
