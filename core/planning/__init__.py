"""The memory plan, and where experts live."""
