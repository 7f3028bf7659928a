"""Launches `attend`, between the Triton kernels that write the cache and merge the splits."""

import math
from pathlib import Path

import torch
from torch import Tensor

from archfit_paged_attention.attention import Arguments, PagedAttention, decode_shape, strided
from archfit_paged_attention.volta import config
from archfit_paged_attention.volta.merge_kernel import merge_all_kernel
from core import Device
from core.cuda import Kernel
from core.cuda.compiler import Defines, macros_of
from core.cuda.sizes import WARP, power_of_two_up
from core.ops import AttentionRequest, AttentionWeights, Batch

_SOURCE = Path(__file__).with_name("attend.cu")


class VoltaAttention(PagedAttention):
    def __init__(
        self, request: AttentionRequest, weights: AttentionWeights, device: Device
    ) -> None:
        super().__init__(request, weights, device)
        layer: Defines = {
            "HEADS": request.heads,
            "KV_HEADS": request.kv_heads,
            "HEAD_WIDTH": request.head_dim,
            "PAGE_SIZE": request.page_size,
            "WINDOW": self._window or 0,
            "KV_FP8": request.kv_fp8,
            "SINKS": request.sinks,
            "GATED": request.gated,
        }
        self._decode_block = config.decode_block(request, device)
        self._prefill_block = config.prefill_block(request)
        self._kernels = {
            block: Kernel(_SOURCE, "attend", device, defines={**layer, **macros_of(block)})
            for block in (self._decode_block, self._prefill_block)
        }

    def _decode(
        self, out: Tensor, qkv: Arguments, gate: Arguments, paged: Arguments, batch: Batch
    ) -> None:
        count, rows = decode_shape(batch)
        self._prepare(out, qkv, paged, batch, range(count), rows)
        splits = config.decode_splits(self._request, self._device, count, rows)
        results = self._results(out, count * rows, splits, gate)
        self._launch(self._decode_block, results, paged, batch, range(count), rows, splits)
        if splits > 1:
            self._merge(results, batch, range(count * rows), power_of_two_up(splits))

    def _attend(self, out: Tensor, gate: Tensor | None, paged: Arguments, batch: Batch) -> None:
        prompts, rows = range(batch.decodes, len(batch.slots)), range(batch.decodes, len(out))
        splits = config.prefill_splits(self._request, self._device, batch)
        results = self._results(out, len(rows), splits, strided(gate))
        self._launch(self._prefill_block, results, paged, batch, prompts, batch.longest, splits)
        # An empty grid launches nothing, but loads the kernel, so that no later request has to.
        self._merge(results, batch, rows if splits > 1 else rows[:0], config.MAX_PREFILL_SPLITS)

    def _results(self, out: Tensor, rows: int, splits: int, gate: Arguments) -> Arguments:
        """The arguments that both kernels begin with. A lone split has no partial outputs."""
        shape = (rows if splits > 1 else 0, self._request.heads, splits)
        lses = out.new_empty(shape, dtype=torch.float32)
        return out, lses.new_empty((*shape, self._request.head_dim)), lses, splits, *gate

    def _launch(
        self, block: config.Block, results: Arguments, paged: Arguments, batch: Batch,
        sequences: range, longest: int, splits: int,
    ) -> None:  # fmt: skip
        request = self._request
        self._kernels[block].launch(
            (block.needed(request, longest) * splits, request.kv_heads, len(sequences)),
            block.warps * WARP, *results, *paged, batch.offsets, batch.positions, sequences.start,
            request.scale * math.log2(math.e), self._sinks,
        )  # fmt: skip

    def _merge(self, results: Arguments, batch: Batch, rows: range, most_splits: int) -> None:
        merge_all_kernel[len(rows), self._request.heads](
            *results, batch.positions, rows.start, self._sinks,
            self._request.head_dim, self._block_d, most_splits,
        )  # fmt: skip
