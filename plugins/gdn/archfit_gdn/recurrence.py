"""The launcher: a batch's decodes take the packed step, and its other sequences the chunked one."""

import torch
import triton
from torch import Tensor

from archfit_gdn.decode_kernel import decode_kernel
from archfit_gdn.prefill_kernels import convolve_kernel, norm_kernel, scan_kernel, solve_kernel
from archfit_gdn.tiles import CHUNK, CONV_TOKENS, choose_tiles, decode_tile, operand_dtype
from core import Device
from core.ops import Batch, RecurrenceRequest, RecurrenceWeights, RecurrentState

_NORM_HEADS = 8


class GatedDeltaNet:
    def __init__(
        self, request: RecurrenceRequest, weights: RecurrenceWeights, device: Device
    ) -> None:
        self._device = device
        self._shape = (request.key_heads, request.value_heads, request.key_dim, request.value_dim)
        self._taps = weights.conv.T.contiguous()  # [tap, channel], so that loads coalesce
        self._decay = (weights.a_log, weights.dt_bias)
        self._norm = (weights.norm, float(request.eps))
        self._tiles = choose_tiles(request, device)
        self._operands = operand_dtype(request)

    def __call__(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        out = z.new_empty(z.shape)
        gates = (b, b.stride(0), a, a.stride(0))
        if batch.decodes:
            tiles, heads = self._tiles, self._shape[1]
            pdl = self._device.has_dependent_launch
            rows, warps = decode_tile(tiles, self._device, heads, batch.decodes)
            decode_kernel[(batch.decodes * heads,)](
                out, qkv, qkv.stride(0), z, z.stride(0), *gates,
                state.conv, state.memory, batch.slots, batch.starts,
                self._taps, *self._decay, *self._norm,
                *self._shape, len(self._taps), tiles.key, tiles.value, rows, pdl,
                num_warps=warps, launch_pdl=pdl,
            )  # fmt: skip
        if len(qkv) > batch.decodes:
            self._prefill(out, qkv, z, gates, state, batch)
        return out

    def _prefill(
        self,
        out: Tensor,
        qkv: Tensor,
        z: Tensor,
        gates: tuple[Tensor, int, Tensor, int],
        state: RecurrentState,
        batch: Batch,
    ) -> None:
        tiles, rows, first = self._tiles, len(qkv), batch.decodes
        key_heads, heads, _, value_dim = self._shape
        sequences = len(batch.slots) - first
        where = (batch.offsets, batch.slots, batch.starts, first)
        mixed = qkv.new_empty(qkv.shape, dtype=self._operands)
        matrices = mixed.new_empty((rows, heads, 2, CHUNK))
        decays = qkv.new_empty((rows, heads), dtype=torch.float32)

        convolve_kernel[triton.cdiv(batch.longest, CONV_TOKENS), 2 * key_heads + heads, sequences](
            mixed, qkv, qkv.stride(0), state.conv, self._taps, *where,
            *self._shape, len(self._taps), CONV_TOKENS, max(tiles.key, tiles.value),
        )  # fmt: skip
        solve_kernel[triton.cdiv(batch.longest, CHUNK), heads, sequences](
            matrices, decays, mixed, *gates, *self._decay, batch.offsets, first,
            *self._shape, CHUNK, tiles.key,
        )  # fmt: skip
        scan_kernel[triton.cdiv(value_dim, tiles.scan_rows), heads, sequences](
            out, mixed, matrices, decays, state.memory, *where,
            *self._shape, CHUNK, tiles.key, tiles.scan_rows, num_stages=tiles.scan_stages,
        )  # fmt: skip
        norm_kernel[rows - first, triton.cdiv(heads, _NORM_HEADS)](
            out, z, z.stride(0), *self._norm, first, heads, value_dim, _NORM_HEADS, tiles.value
        )
