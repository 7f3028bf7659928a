"""Finding the installed plugins, and collecting what they offer."""
