"""The built-in model families, one in each module."""
