"""Benchmarks of one operation at a time."""
