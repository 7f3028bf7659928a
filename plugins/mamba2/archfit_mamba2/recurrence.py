"""The launcher. Decodes take one kernel, drafts or prompts two, and one norm ends them all."""

import math

import torch
from torch import Tensor

from archfit_mamba2 import tiles
from archfit_mamba2.decode_kernel import decode_kernel
from archfit_mamba2.norm_kernel import norm_kernel
from archfit_mamba2.prepare_kernel import prepare_kernel
from archfit_mamba2.scan_kernels import chunk_scan_kernel, token_scan_kernel
from archfit_mamba2.verify_kernels import commit_kernel, convolve_drafts_kernel, verify_kernel
from core import Device
from core.cuda.sizes import divide_up, power_of_two_up
from core.ops import Batch, RecurrenceRequest, RecurrenceWeights, RecurrentState


class Mamba2:
    def __init__(
        self, request: RecurrenceRequest, weights: RecurrenceWeights, device: Device
    ) -> None:
        assert weights.conv_bias is not None
        assert weights.skip is not None
        self._request, self._device, self._gain = request, device, weights.norm
        # formulas.py describes these two layouts.
        self._conv = torch.vstack([weights.conv.T, weights.conv_bias]).contiguous()
        log2_decay = -weights.a_log.float().exp() / math.log(2)
        self._scalars = torch.stack([weights.dt_bias.float(), log2_decay, weights.skip])
        self._shape = (request.key_heads, request.value_heads, request.key_dim, request.value_dim)
        self._taps_and_ring = (request.conv_width, request.ring_length)
        self._state_block, self._wide = tiles.state_block(request), tiles.wide_dtype(request)
        self._prefill_tiles = tiles.prefill_tiles(request, device)
        self._norm_tile, self._verify_tile = tiles.norm_tile(request), tiles.verify_tile(request)
        self._is_chunked, self._pdl = tiles.is_chunked(device), device.has_dependent_launch

    def __call__(
        self, xbc: Tensor, z: Tensor, b: None, dt: Tensor, state: RecurrentState, batch: Batch
    ) -> Tensor:
        out = z.new_empty(z.shape)
        y = out if out.dtype == self._wide else torch.empty_like(out, dtype=self._wide)
        if batch.decodes:
            self._decode(y, xbc, dt, state, batch)
        if batch.draft_rows:
            self._verify(y, xbc, dt, state, batch)
        elif len(z) > batch.decodes:
            self._scan(y, *self._prepare(xbc, dt, state.conv, batch), state.memory, batch)
        self._norm(out, y, z, batch)
        return out

    def commit(self, state: RecurrentState, batch: Batch) -> None:
        (_, heads, size, width), (rows, warps) = self._shape, self._verify_tile
        commit_kernel[len(batch.slots) * heads, divide_up(width, rows)](
            state.memory, batch.slots, *_updates(state),
            heads, size, width, self._request.draft_rows, self._state_block, rows,
            num_warps=warps,
        )  # fmt: skip

    def _decode(
        self, y: Tensor, xbc: Tensor, dt: Tensor, state: RecurrentState, batch: Batch
    ) -> None:
        request = self._request
        rows, warps = tiles.decode_tile(request, self._device, batch.decodes)
        decode_kernel[(batch.decodes * request.value_heads * divide_up(request.value_dim, rows),)](
            y, xbc, xbc.stride(0), dt, dt.stride(0),
            state.conv, state.memory, batch.slots, batch.starts, self._conv, self._scalars,
            *self._shape, *self._taps_and_ring, self._state_block, rows, self._pdl,
            num_warps=warps, launch_pdl=self._pdl,
        )  # fmt: skip

    def _verify(
        self, y: Tensor, xbc: Tensor, dt: Tensor, state: RecurrentState, batch: Batch
    ) -> None:
        request, (rows, warps) = self._request, self._verify_tile
        sequences, (channels, convolving) = len(batch.slots), tiles.DRAFT_CHANNELS
        mixed = xbc.new_empty(xbc.shape, dtype=torch.float32)
        convolve_drafts_kernel[sequences, divide_up(request.channels, channels)](
            mixed, xbc, xbc.stride(0), state.conv, batch.slots, batch.starts, batch.draft_rows,
            self._conv, request.channels, *self._taps_and_ring, request.draft_rows, channels,
            self._pdl, num_warps=convolving, launch_pdl=self._pdl,
        )  # fmt: skip
        verify_kernel[(sequences * request.value_heads,)](
            y, mixed, dt, dt.stride(0), state.memory, batch.slots, batch.draft_rows, self._scalars,
            *_updates(state), *self._shape, request.draft_rows, self._state_block, rows, self._pdl,
            num_warps=warps, launch_pdl=self._pdl,
        )  # fmt: skip

    def _prepare(
        self, xbc: Tensor, dt: Tensor, rings: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Return the prompts' convolved rows and their steps."""
        (rows, channels), heads = xbc.shape, self._request.value_heads
        chunk, (block, warps) = self._prefill_tiles.chunk, self._prefill_tiles.channels
        convolved = xbc.new_empty((rows, channels))
        steps = xbc.new_empty((heads, rows, 2), dtype=torch.float32)
        programs = divide_up(batch.longest, chunk) * divide_up(channels, block)
        prepare_kernel[programs, len(batch.spans) - batch.decodes](
            convolved, steps, rows, xbc, xbc.stride(0), dt, dt.stride(0), rings, *prompts(batch),
            self._conv, self._scalars, channels, heads, *self._taps_and_ring, chunk, block,
            num_warps=warps,
        )  # fmt: skip
        return convolved, steps

    def _scan(
        self, y: Tensor, convolved: Tensor, steps: Tensor, states: Tensor, batch: Batch
    ) -> None:
        (chunk, _, (rows, warps), stages), request = self._prefill_tiles, self._request
        sequences = len(batch.spans) - batch.decodes
        grid = (divide_up(request.value_dim, rows), request.value_heads, sequences)
        arguments = (
            y, convolved, steps, len(y), states, *prompts(batch), self._scalars,
            *self._shape, self._state_block, rows,
        )  # fmt: skip
        if self._is_chunked:
            chunk_scan_kernel[grid](*arguments, chunk, num_warps=warps, num_stages=stages)
        else:
            token_scan_kernel[grid](*arguments, num_warps=warps)

    def _norm(self, out: Tensor, y: Tensor, z: Tensor, batch: Batch) -> None:
        request, (groups, warps) = self._request, self._norm_tile
        width = tiles.group_width(request)
        norm_kernel[len(z), divide_up(request.key_heads, groups)](
            out, y, z, z.stride(0), batch.positions, self._gain, float(request.eps),
            request.key_heads, width, groups, power_of_two_up(width), self._pdl,
            num_warps=warps, launch_pdl=self._pdl,
        )  # fmt: skip


def _updates(state: RecurrentState) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    updates = state.updates
    assert updates is not None
    return updates.keys, updates.values, updates.decays, updates.kept


def prompts(batch: Batch) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return the kernel arguments that describe the sequences after the decodes."""
    return batch.offsets, batch.slots, batch.starts, batch.decodes
