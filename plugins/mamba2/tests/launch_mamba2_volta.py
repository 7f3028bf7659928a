"""Launches mamba2.volta's prefill on a ragged batch: a script for compute-sanitizer to watch."""

from support.chunk_scans import launch_ragged

if __name__ == "__main__":
    launch_ragged("mamba2.volta", mamba2=True)
