"""Random weights for a model of vLLM's.

Its own dummy weights leave packed integers unset and make half of all scales negative. That can
give NaNs, with which a MoE sends every token to the same experts and seems faster than it is.
"""

import math

import torch

_SPREAD = 0.01
"""The standard deviation of a matrix's values, once they are dequantized."""

_SCALES = {
    "scales": _SPREAD / 6.5,  # The difference of two random 4-bit integers spreads by 6.5.
    "weight_scale_2": _SPREAD / 2.9,  # A random FP4 value spreads by 2.9.
    "weight_scale": _SPREAD,
    "weight_scale_inv": _SPREAD,
    "input_scale": 0.05,  # FP8 activations then saturate at 22.
}
"""The value of each kind of scale, by the end of its name."""

_MXFP4_EXPONENT = 127 + round(math.log2(_SCALES["weight_scale_2"]))
"""A scale of MXFP4 is a power of two, which is stored as its biased exponent."""

_EMBEDDINGS = ("embed_tokens.weight", "embedding.weight")


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    """Fill the parameters as a checkpoint would, before vLLM repacks them for its kernels."""
    # A large embedding keeps tokens apart through all layers, so they take different experts.
    # Gemma enlarges its own, and a larger one would take the logits of its tied head to their cap.
    is_enlarged = any(name.endswith("normalizer") for name, _ in model.named_buffers())
    embedding_spread = _SPREAD if is_enlarged else 1.0
    for name, parameter in model.named_parameters():
        # Norms start as the identity, and the KV cache's scales may be missing from a checkpoint.
        if "norm" not in name and not name.endswith(
            ("q_scale", "k_scale", "v_scale", "prob_scale")
        ):
            _fill(name, parameter.data, embedding_spread)


def _fill(name: str, tensor: torch.Tensor, embedding_spread: float) -> None:
    is_fp8 = tensor.dtype == torch.float8_e4m3fn
    scale = next((value for ending, value in _SCALES.items() if name.endswith(ending)), None)
    if scale is not None and tensor.dtype == torch.uint8:
        tensor.fill_(_MXFP4_EXPONENT)
    elif not tensor.is_floating_point():
        tensor.view(torch.uint8).random_(0, 256)
    elif scale is not None:
        # Scales in FP8 are those of NVFP4's blocks, whose size comes from the matrix's own scale.
        tensor.copy_(torch.full_like(tensor, 1.0 if is_fp8 else scale, dtype=torch.float32))
    elif is_fp8:
        tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16))
    elif name.endswith(".A"):
        # Mamba's state is multiplied by exp(A * dt) at each token, so it grows unless A < 0.
        tensor.fill_(-1.0)
    else:
        tensor.normal_(std=embedding_spread if name.endswith(_EMBEDDINGS) else _SPREAD)
