"""Judging backends, choosing among them, and reporting the choice."""
