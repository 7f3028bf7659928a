"""`dense.fp8_w8a8`: FP8 weights and FP8 activations, on FP8 tensor cores."""
