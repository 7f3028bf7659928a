"""Sizes and dtypes as people write them."""

import re

import torch

from core.errors import ArchfitError

MiB = 2**20
GiB = 2**30

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_DTYPES = {
    name: dtype
    for dtype, names in {
        torch.float32: ("float32", "fp32"),
        torch.bfloat16: ("bfloat16", "bf16"),
        torch.float16: ("float16", "fp16"),
    }.items()
    for name in names
}


def parse_bytes(name: str, size: int | float | str) -> int:
    """A number of bytes, or a string such as "11GiB" or "7.5 GB"."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(size).lower())
    if match is None or match[2] not in _UNITS:
        raise ArchfitError(f'{name} must be a number of bytes or a size like "11GiB", not {size!r}')
    return int(float(match[1]) * _UNITS[match[2]])


def parse_memory(name: str, size: int | float | str, total: int) -> int:
    """A size as for `parse_bytes`, or a share of `total` such as "90%"."""
    if not str(size).strip().endswith("%"):
        return parse_bytes(name, size)
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", str(size))
    if match is None or not 0 < float(match[1]) <= 100:
        raise ArchfitError(f"{name} as a share must be above 0% and at most 100%, not {size!r}")
    return int(total * float(match[1]) / 100)


def format_bytes(size: float) -> str:
    for unit, name in ((GiB, "GiB"), (MiB, "MiB"), (1024, "KiB")):
        if size >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size:.0f} B"


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ArchfitError(f"dtype must be float32, bfloat16 or float16, not {name!r}")
    return _DTYPES[name]


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
