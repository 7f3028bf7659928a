"""Random weights and inputs for a request, laid out as the engine passes them."""

import torch

from core import ops
from support.rig import WHERE, randn


def gemm_weights(request):
    inputs, outputs, dtype = request.in_features, request.out_features, request.dtype
    return ops.GemmWeights(
        ops.DenseWeight(randn(outputs, inputs, dtype=dtype, scale=inputs**-0.5)),
        norm=randn(inputs, dtype=dtype, scale=0.5) if request.norm else None,
        bias=randn(outputs, dtype=dtype) if request.bias else None,
    )


def gemm_inputs(request, rows):
    """x and the residual, both with gaps between their rows."""
    x = randn(rows, request.in_features + 16, dtype=request.dtype, scale=2)[:, :-16]
    residual = randn(rows, request.out_features + 32, dtype=request.dtype)[:, :-32]
    return x, residual if request.residual else None


def attention_weights(request):
    gains = [randn(request.head_dim, dtype=request.dtype) for _ in "qk"]
    pairs = request.rotary_dim // 2
    return ops.AttentionWeights(
        q_norm=gains[0] if request.qk_norm else None,
        k_norm=gains[1] if request.qk_norm else None,
        frequencies=1e4 ** -(torch.arange(pairs, device=WHERE) / pairs) if pairs else None,
    )


def attention_inputs(request, rows):
    """q, k, v and the gate, as views of one projection."""
    heads = [2 * request.heads, request.kv_heads, request.kv_heads]
    q, k, v = randn(rows, sum(heads), request.head_dim, dtype=request.dtype).split(heads, dim=1)
    return q[:, 0::2], k, v, q[:, 1::2] if request.gated else None


def recurrence_weights(request):
    heads, dtype = request.value_heads, request.dtype
    return ops.RecurrenceWeights(
        conv=randn(request.channels, request.conv_width, dtype=dtype, scale=0.5),
        a_log=torch.linspace(-5, 1, heads, device=WHERE),  # from long memories to short ones
        dt_bias=randn(heads, dtype=torch.float32),
        norm=randn(request.value_dim, dtype=dtype),
    )


def recurrence_inputs(request, rows):
    """qkv, z, b and a, as views of one projection."""
    heads = request.value_heads
    widths = [request.channels, heads * request.value_dim, heads, heads]
    return randn(rows, sum(widths), dtype=request.dtype).split(widths, dim=1)
