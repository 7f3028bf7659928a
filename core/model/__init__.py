"""A config turned into layer descriptions, for both the selector and the engine."""
