"""The launcher of Hopper's decode. Prefill is that of any other card."""

import math
from pathlib import Path

import torch
from torch import Tensor

from archfit_paged_attention.attention import Arguments, PagedAttention
from archfit_paged_attention.hopper import (
    FEW,
    MANY,
    PAGE_SIZE,
    RINGS_BYTES,
    TILE_HEADS,
    Shape,
    divide,
)
from core import Device
from core.cuda import Kernel
from core.cuda.compiler import VALUES, Defines
from core.cuda.sizes import WARP, divide_up
from core.ops import AttentionRequest, AttentionWeights, Batch, Norm


class HopperAttention(PagedAttention):
    def __init__(
        self, request: AttentionRequest, weights: AttentionWeights, device: Device
    ) -> None:
        super().__init__(request, weights, device)
        norm = request.qk_norm or Norm(0.0)
        self._q_gains, self._k_gains = (
            None if gain is None else gain.float() + norm.offset
            for gain in (weights.q_norm, weights.k_norm)
        )
        self._scoring = (float(norm.eps), weights.frequencies, request.scale * math.log2(math.e))
        self._tiles = request.kv_heads * divide_up(request.heads // request.kv_heads, TILE_HEADS)
        self._kernels = {shape: self._compile(shape) for shape in (FEW, MANY)}

    def _decode(
        self, out: Tensor, qkv: Arguments, gate: Arguments, paged: Arguments, batch: Batch
    ) -> None:
        request, rows = self._request, batch.decodes
        shape, splits = divide(self._device, self._tiles, rows)
        sweep, join = self._kernels[shape]
        masses = out.new_empty((rows, request.heads, splits), dtype=torch.float32)
        parts = masses.new_empty((*masses.shape, request.head_dim))
        sweep.launch(
            (self._tiles, rows, splits), shape.warps * WARP, parts, masses, *qkv[:3], *paged,
            batch.positions, self._q_gains, *self._scoring, dependent=True,
        )  # fmt: skip
        join.launch(
            (request.heads, rows), request.head_dim // 2, out, parts, masses, splits,
            *qkv, *gate, *paged, batch.positions, self._q_gains, self._k_gains, *self._scoring,
            dependent=True,
        )  # fmt: skip

    def _compile(self, shape: Shape) -> list[Kernel]:
        request, device = self._request, self._device
        shared = RINGS_BYTES + 2 * TILE_HEADS * (request.head_dim + 8)
        defines: Defines = {
            "VALUE": VALUES[request.dtype],
            "HEADS": request.heads,
            "KV_HEADS": request.kv_heads,
            "HEAD_WIDTH": request.head_dim,
            "NORMS": request.qk_norm is not None,
            "PAIRS": request.rotary_dim // 2,
            "WINDOW": self._window or 0,
            "SWEEP_WARPS": shape.warps,
            "STAGES": RINGS_BYTES // (shape.warps * 4 * PAGE_SIZE * request.head_dim),
            "PREFETCHES": shape.prefetches,
            "AT_ONCE": shape.at_once,
            "SHARED": shared,
        }
        return [
            Kernel(Path(__file__).with_name(f"{name}.cu"), name, device, defines=defines, shared=n)
            for name, n in (("sweep", shared), ("join", 0))
        ]
