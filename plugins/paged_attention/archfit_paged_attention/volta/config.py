"""Thread blocks, split counts and limits. The declaration imports this, so it needs no Triton."""

from collections.abc import Iterator
from typing import NamedTuple

from archfit_paged_attention import tiles
from core import Device
from core.cuda.arguments import PIECE_VALUES
from core.cuda.sizes import divide_up, power_of_two_up, round_up
from core.ops import AttentionRequest, Batch

MAX_HEAD_DIM = 256
MAX_PREFILL_SPLITS = 16

_TILE_KEYS = 32
_STEP_VALUES = 32  # Heads are padded to a multiple of this.
_BAND_ROWS = 8


class Block(NamedTuple):
    """A thread block of `attend`. A row is one query head of one token."""

    warps: int
    bands: int
    """How many times eight rows each warp has."""

    resident_blocks: int
    """How many of them an SM runs at once, which bounds a thread's registers."""

    @property
    def rows(self) -> int:
        return self.warps * self.bands * _BAND_ROWS

    def needed(self, request: AttentionRequest, tokens: int) -> int:
        """How many of them one KV head of a sequence with so many new tokens takes."""
        return divide_up(tokens * request.heads // request.kv_heads, self.rows)


def shared_bytes(head_dim: int) -> int:
    """A tile of keys and one of values, with two spare pieces after each token."""
    return 2 * _TILE_KEYS * 2 * (round_up(head_dim, _STEP_VALUES) + 2 * PIECE_VALUES)


def decode_block(request: AttentionRequest, device: Device) -> Block:
    """A decode waits for memory, so an SM runs several small blocks that all keep loading."""
    by_registers = 3 if request.head_dim <= 128 else 2
    by_memory = device.shared_memory // shared_bytes(request.head_dim)
    return Block(warps=4, bands=1, resident_blocks=min(by_registers, by_memory))


def prefill_block(request: AttentionRequest) -> Block:
    """As many rows as an SM's registers hold, since all of them share each read of a tile."""
    bands = 4 if request.head_dim <= 64 else 3 if request.head_dim <= 128 else 1
    return Block(warps=8, bands=bands, resident_blocks=1)


def decode_splits(request: AttentionRequest, device: Device, sequences: int, rows: int) -> int:
    """The batch size is rounded up for the same reason as in `tiles.decode_splits`."""
    block = decode_block(request, device)
    blocks = power_of_two_up(sequences) * request.kv_heads * block.needed(request, rows)
    return max(1, min(block.resident_blocks * device.multiprocessors // blocks, tiles.MAX_SPLITS))


def prefill_splits(request: AttentionRequest, device: Device, batch: Batch) -> int:
    wanted = tiles.prefill_splits(request, device, batch, prefill_block(request).rows)
    return min(wanted, MAX_PREFILL_SPLITS)


def workspace(request: AttentionRequest, device: Device) -> int:
    """The partial outputs and LSEs. Contexts are split only until the blocks fill the card."""
    blocks = (decode_block(request, device), prefill_block(request))
    rows = device.multiprocessors * max(block.resident_blocks * block.rows for block in blocks)
    return 4 * rows * (request.head_dim + 1)


def limits(request: AttentionRequest, device: Device) -> Iterator[str]:
    if request.head_dim > MAX_HEAD_DIM:
        yield f"takes heads up to {MAX_HEAD_DIM} wide, not {request.head_dim}"
    if request.head_dim % PIECE_VALUES:
        yield f"takes heads whose width is a multiple of {PIECE_VALUES}, not {request.head_dim}"
