"""Launches the CUDA decode kernels. Prefill is inherited, and runs on the Triton kernels."""

import math
from pathlib import Path

import torch
from torch import Tensor

from archfit_paged_attention.attention import Arguments, PagedAttention
from archfit_paged_attention.hopper.config import (
    KV_BUFFER_BYTES,
    LARGE_BATCH,
    PAGE_SIZE,
    SMALL_BATCH,
    TILE_HEADS,
    LaunchConfig,
    plan_decode,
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
        group = request.heads // request.kv_heads
        self._head_tiles = request.kv_heads * divide_up(group, TILE_HEADS)
        self._kernels = {config: self._compile(config) for config in (SMALL_BATCH, LARGE_BATCH)}

    def _decode(
        self, out: Tensor, qkv: Arguments, gate: Arguments, paged: Arguments, batch: Batch
    ) -> None:
        request, rows = self._request, batch.decodes
        config, splits = plan_decode(self._device, self._head_tiles, rows)
        split_kv, merge = self._kernels[config]
        lses = out.new_empty((rows, request.heads, splits), dtype=torch.float32)
        partials = lses.new_empty((*lses.shape, request.head_dim))
        split_kv.launch(
            (self._head_tiles, rows, splits), config.warps * WARP, partials, lses, *qkv[:3], *paged,
            batch.positions, self._q_gains, *self._scoring, dependent=True,
        )  # fmt: skip
        merge.launch(
            (request.heads, rows), request.head_dim // 2, out, partials, lses, splits,
            *qkv, *gate, *paged, batch.positions, self._q_gains, self._k_gains, *self._scoring,
            dependent=True,
        )  # fmt: skip

    def _compile(self, config: LaunchConfig) -> list[Kernel]:
        request, device = self._request, self._device
        shared = KV_BUFFER_BYTES + 2 * TILE_HEADS * (request.head_dim + 8)
        defines: Defines = {
            "VALUE": VALUES[request.dtype],
            "HEADS": request.heads,
            "KV_HEADS": request.kv_heads,
            "HEAD_WIDTH": request.head_dim,
            "NORMS": request.qk_norm is not None,
            "PAIRS": request.rotary_dim // 2,
            "WINDOW": self._window or 0,
            "SPLIT_WARPS": config.warps,
            "STAGES": KV_BUFFER_BYTES // (config.warps * 4 * PAGE_SIZE * request.head_dim),
            "PREFETCHES": config.prefetches,
            "MERGED_AT_ONCE": config.merged_at_once,
            "SHARED": shared,
        }
        return [
            Kernel(Path(__file__).with_name(f"{name}.cu"), name, device, defines=defines, shared=n)
            for name, n in (("split_kv", shared), ("merge", 0))
        ]
