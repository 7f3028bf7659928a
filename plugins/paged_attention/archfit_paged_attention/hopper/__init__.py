"""Split-KV decode and prefill in CUDA C++, for sm_90a."""
