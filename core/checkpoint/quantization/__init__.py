"""Quantization configs, read into a scheme for each projection. One module per quantizer."""
