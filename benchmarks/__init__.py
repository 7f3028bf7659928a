"""Benchmarks, to be run from the root of the repository. docs/performance.md has the figures."""
