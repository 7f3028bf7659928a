"""Trials of backends in child processes, and the cache of their verdicts."""
