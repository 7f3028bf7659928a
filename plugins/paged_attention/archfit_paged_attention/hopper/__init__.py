"""Split-KV decode in CUDA C++, for sm_90a."""
