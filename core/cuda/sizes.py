"""The arithmetic of grids and tiles. Unlike Triton's own, a declaration can import it."""

WARP = 32
"""The number of threads in a warp."""

RESERVED_BYTES = 1024
"""The shared memory that CUDA reserves for itself in each block."""


def divide_up(total: int, size: int) -> int:
    return -(-total // size)


def round_up(total: int, size: int) -> int:
    return divide_up(total, size) * size


def power_of_two_up(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def power_of_two_down(count: int) -> int:
    """Return the largest power of two that is at most `count`, which must be positive."""
    return 1 << (count.bit_length() - 1)
