"""What `archfit bench` measures."""
