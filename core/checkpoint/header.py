"""Where one safetensors file keeps its tensors."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from core.errors import ArchfitError

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
DTYPES = FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32, "U8": torch.uint8}
"""Those that a model's tensors can have."""


class Entry(NamedTuple):
    file: Path
    key: str
    offset: int
    """From the start of the file."""

    dtype: str
    shape: tuple[int, ...]


def read_header(file: Path) -> Iterator[Entry]:
    try:
        # The library checks the header against the file, but does not tell offsets.
        with safe_open(file, framework="numpy"), file.open("rb") as raw:
            size = int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(size))
    except (OSError, SafetensorError) as error:
        raise ArchfitError(f"{file} is not a whole safetensors file: {error}") from error
    header.pop("__metadata__", None)
    for key, info in header.items():
        offset = 8 + size + info["data_offsets"][0]
        yield Entry(file, key, offset, info["dtype"], tuple(info["shape"]))
