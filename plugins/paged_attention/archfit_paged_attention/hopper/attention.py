"""Launches the CUDA kernels.

A prefill still uses Triton to prepare its queries and write the KV cache. With heads that have no
entry in `PREFILL_TILES`, it uses Triton for the attention too.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from archfit_paged_attention.attention import Arguments, PagedAttention, decode_shape, strided
from archfit_paged_attention.hopper.config import (
    PREFILL_TILES,
    LaunchConfig,
    decode_configs,
    plan_decode,
    prefill_splits,
)
from core import Device
from core.cuda import Kernel
from core.cuda.arguments import PIECE_VALUES
from core.cuda.compiler import VALUES, Defines, macros_of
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
        # Kernels for drafts are compiled at their first use, since few counts of rows ever occur.
        self._decode_kernels = {(c, 1): self._compile_decode(c, 1) for c in decode_configs(request)}
        self._tile = PREFILL_TILES.get(request.head_dim)
        if self._tile is not None:
            shared = self._tile.shared_bytes(request.head_dim)
            defines = {**macros_of(self._tile), "GATED": request.gated, "SHARED": shared}
            self._prefill = self._compile("prefill.cu", "prefill", defines, shared)
            self._merge_splits = self._compile("prefill.cu", "merge_splits", defines)

    def _decode(
        self, out: Tensor, qkv: Arguments, gate: Arguments, paged: Arguments, batch: Batch
    ) -> None:
        request, (sequences, rows) = self._request, decode_shape(batch)
        config, splits = plan_decode(request, self._device, sequences, rows)
        if (config, rows) not in self._decode_kernels:
            self._decode_kernels[config, rows] = self._compile_decode(config, rows)
        split_kv, merge = self._decode_kernels[config, rows]
        lses = out.new_empty((sequences * rows, request.heads, splits), dtype=torch.float32)
        partials = lses.new_empty((*lses.shape, request.head_dim))
        split_kv.launch(
            (config.tiles(request, rows), sequences, splits), config.warps * WARP,
            partials, lses, *qkv[:3], *paged, batch.positions, self._q_gains, *self._scoring,
            dependent=True,
        )  # fmt: skip
        merge.launch(
            (request.heads, len(lses) // config.rows_per_merge(rows)), request.head_dim // 2,
            out, partials, lses, splits, *qkv, *gate, *paged, batch.positions,
            self._q_gains, self._k_gains, *self._scoring, self._sinks, dependent=True,
        )  # fmt: skip

    def _attend(self, out: Tensor, gate: Tensor | None, paged: Arguments, batch: Batch) -> None:
        request, tile, tokens = self._request, self._tile, len(out) - batch.decodes
        if tile is None:
            super()._attend(out, gate, paged, batch)
            return
        splits = prefill_splits(request, self._device, batch)
        merged = tokens if splits > 1 else 0
        lses = out.new_empty((merged, request.heads, splits), dtype=torch.float32)
        partials = lses.new_empty((*lses.shape, request.head_dim))
        results = (out, partials, lses, splits, *strided(_aligned(gate)))
        blocks = divide_up(batch.longest * request.heads // request.kv_heads, tile.rows)
        self._prefill.launch(
            (blocks * splits, request.kv_heads, len(batch.slots) - batch.decodes),
            (1 + tile.consumers) * 4 * WARP,
            *results, *paged, batch.offsets, batch.starts, batch.decodes, self._scoring[-1],
            self._sinks,
        )  # fmt: skip
        # An empty grid launches nothing, but loads the kernel, so that no later request has to.
        threads = request.head_dim // PIECE_VALUES
        self._merge_splits.launch((merged, request.heads), threads, *results, batch.decodes)

    def _compile_decode(self, config: LaunchConfig, rows: int) -> tuple[Kernel, Kernel]:
        request = self._request
        shared = config.shared_bytes(request)
        defines: Defines = {
            "NORMS": request.qk_norm is not None,
            "PAIRS": request.rotary_dim // 2,
            "ROTARY_SCALE": repr(float(request.rotary_scale)),
            "HADAMARD": request.hadamard,
            "QUERY_GROWTH": repr(float(request.query_growth)),
            "QUERY_PERIOD": request.query_period,
            "V_NORMS": self._v_eps is not None,
            "V_EPS": repr(self._v_eps or 0.0),
            "ROWS": rows,
            "TEAMS": config.teams,
            "TEAM_WARPS": config.team_warps,
            "RESIDENT_BLOCKS": config.resident_blocks(request),
            "STAGES": config.stages(request),
            "PREFETCHES": config.prefetches,
            "MERGED_AT_ONCE": config.merged_at_once,
            "SPENDS_REGISTERS": config.spends_registers,
            "MERGED_ROWS": config.rows_per_merge(rows),
            "SHARED": shared,
        }
        split_kv = self._compile("split_kv.cu", "split_kv", defines, shared)
        return split_kv, self._compile("merge.cu", "merge", defines)

    def _compile(self, source: str, name: str, defines: Defines, shared: int = 0) -> Kernel:
        request = self._request
        layer: Defines = {
            "VALUE": VALUES[request.dtype],
            "HEADS": request.heads,
            "KV_HEADS": request.kv_heads,
            "HEAD_WIDTH": request.head_dim,
            "WINDOW": self._window or 0,
            "KV_FP8": request.kv_fp8,
            "SINKS": request.sinks,
        }
        path = Path(__file__).with_name(source)
        return Kernel(path, name, self._device, defines={**layer, **defines}, shared=shared)


def _aligned(heads: Tensor | None) -> Tensor | None:
    """Return the view itself if each of its heads begins on 16 bytes, and otherwise a copy."""
    if heads is None or not (heads.data_ptr() | 2 * heads.stride(0) | 2 * heads.stride(1)) % 16:
        return heads
    return heads.clone(memory_format=torch.contiguous_format)
