"""Making several ranks take the step that one process would take on the joined batch."""
