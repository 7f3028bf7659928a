"""The arithmetic of grids and tiles. Unlike Triton's own, a declaration can import it."""

WARP = 32
"""Threads."""

RESERVED_BYTES = 1024
"""Of an SM's shared memory: CUDA's own, for each block."""


def divide_up(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return divide_up(total, size) * size


def power_of_two_up(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_down(count: int) -> int:
    """The largest that is at most a positive `count`."""
    return 1 << (count.bit_length() - 1)
