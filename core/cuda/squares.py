"""What launchers need to know of include/squares.cuh and include/chunk_scan.cuh."""

from collections.abc import Iterator

import torch

from core.cuda.compiler import VALUES, Defines

SIDE = 32
"""The rows and the columns of a square, and so the tokens of a chunk."""

THREADS = 128

SCAN_SHARED_MEMORY = 32 * 1024
"""A scan's block stays within this, so that a V100's SM holds three and a T4's two."""

_MAX_KEY_DIM = 128


def state_limits(key_dim: int, value_dim: int) -> Iterator[str]:
    """A head's state must be whole squares, and a block's rows of it must fit its registers."""
    if key_dim % SIDE or value_dim % SIDE:
        yield f"takes states whose sides are multiples of {SIDE}, not {value_dim} x {key_dim}"
    if key_dim > _MAX_KEY_DIM:
        yield f"takes states with up to {_MAX_KEY_DIM} columns, not {key_dim}"


def scan_macros(key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> Defines:
    return {
        "VALUE": VALUES[torch.float16],
        "KEY_HEADS": key_heads,
        "VALUE_HEADS": value_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
    }
