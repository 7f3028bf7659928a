"""Where one safetensors file keeps its tensors.

The file is the header's length in 8 bytes, the header as JSON, and the tensors end to end. The
safetensors library tells no offsets, and its errors give neither sizes nor, mostly, names.
"""

import math
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from core.checkpoint.files import MAX_JSON_BYTES, opened, parse_object
from core.errors import ArchfitError

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = {
    **FLOATS,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
"""The dtypes in which a model's tensors can be stored."""

_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}
_LENGTH_BYTES = 8
_MAX_AXES = 64
_MAX_NUMBER = 2**64 - 1


class Entry(NamedTuple):
    file: Path
    key: str
    offset: int
    """The position of its first byte in the file."""

    dtype: str
    shape: tuple[int, ...]


def add_once(entries: dict[str, Entry], name: str, entry: Entry) -> None:
    if (first := entries.setdefault(name, entry)) is not entry:
        raise ArchfitError(
            f"{name} is stored twice: as {first.key} in {first.file}, "
            f"and as {entry.key} in {entry.file}"
        )


_Span = tuple[int, int, str]
"""A tensor's first byte and the one after its last, counted from the header's end, and its key."""


def read_header(file: Path) -> list[Entry]:
    """Refuses a file unless each byte after its header belongs to exactly one tensor."""
    header, start, size = _parse(file)
    if not _is_metadata(header.pop("__metadata__", None)):
        raise _damaged(file, "__metadata__ must be an object of strings")
    entries, spans = [], []
    for key, description in header.items():
        try:
            dtype, shape, begin, end = _fields(description)
        except ValueError as error:
            raise _damaged(file, f"{key} {error}") from None
        entries.append(Entry(file, key, start + begin, dtype, shape))
        spans.append((begin, end, key))
    needed = start + _length_without_gaps(file, spans)
    if size < needed:
        raise _truncated(file, size, f"its header calls for {needed:,}")
    if size > needed:
        raise ArchfitError(
            f"{file} has {size - needed:,} byte(s) after its last tensor; download it again"
        )
    return entries


def _parse(file: Path) -> tuple[dict[str, Any], int, int]:
    """Return the header, the offset at which it ends, and the file's size."""
    with opened(file) as (stream, size):
        if size < _LENGTH_BYTES:
            raise _truncated(file, size, f"the length of its header takes {_LENGTH_BYTES}")
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > MAX_JSON_BYTES:
            raise ArchfitError(
                f"{file} is not a safetensors file: it starts with a header length of "
                f"{length:,} bytes, and the limit is {MAX_JSON_BYTES:,}"
            )
        if size < (start := _LENGTH_BYTES + length):
            raise _truncated(file, size, f"its header alone calls for {start:,}")
        try:
            text = stream.read(length).decode()
        except UnicodeDecodeError as error:
            raise ArchfitError(f"the header of {file} is not UTF-8: {error}") from error
    return parse_object(text, f"the header of {file}", unique_keys=True), start, size


def _is_metadata(value: Any) -> bool:
    return value is None or (type(value) is dict and set(map(type, value.values())) <= {str})


def _fields(description: Any) -> tuple[str, tuple[int, ...], int, int]:
    """Return a tensor's dtype, shape and two data offsets.

    A ValueError's message is worded to follow the tensor's name.
    """
    try:
        dtype, shape, span = description["dtype"], description["shape"], description["data_offsets"]
    except (KeyError, TypeError):
        raise ValueError("needs a dtype, a shape and data_offsets") from None
    if type(dtype) is not str or dtype not in _BITS:
        raise ValueError(f"has the unknown dtype {reprlib.repr(dtype)}")
    if not _are_sizes(shape) or len(shape) > _MAX_AXES:
        raise ValueError(f"has the impossible shape {reprlib.repr(shape)}")
    if not _are_sizes(span) or len(span) != 2 or span[0] > span[1]:
        raise ValueError(f"has the impossible data_offsets {reprlib.repr(span)}")
    begin, end = span
    if (bits := math.prod(shape) * _BITS[dtype]) != 8 * (end - begin):
        takes = f"{bits:,} bits" if bits % 8 else f"{bits // 8:,}"
        raise ValueError(f"has {end - begin:,} bytes, but {dtype} of shape {shape} takes {takes}")
    return dtype, tuple(shape), begin, end


def _are_sizes(values: Any) -> bool:
    if type(values) is not list:
        return False
    for value in values:  # noqa: SIM110 - a generator takes twice as long
        if type(value) is not int or not 0 <= value <= _MAX_NUMBER:
            return False
    return True


def _length_without_gaps(file: Path, spans: list[_Span]) -> int:
    reached, previous = 0, ""
    for begin, end, key in sorted(spans):
        if begin < reached:
            raise _damaged(file, f"{key} overlaps {previous}")
        if begin > reached:
            raise _damaged(file, f"the {begin - reached:,} byte(s) before {key} are in no tensor")
        reached, previous = end, key
    return reached


def _damaged(file: Path, problem: str) -> ArchfitError:
    return ArchfitError(f"{file} has a damaged header: {problem}")


def _truncated(file: Path, size: int, need: str) -> ArchfitError:
    return ArchfitError(
        f"{file} is truncated: it has {size:,} bytes, and {need}; download it again"
    )
