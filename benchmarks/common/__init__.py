"""What the benchmarks share: timing, checks against a reference, and the results file."""
