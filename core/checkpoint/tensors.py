"""Which bytes of which safetensors file go into which view. A load backend moves them."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import attrs
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from core.checkpoint.parameters import Parameter, Stored
from core.checkpoint.quantization.names import PREFIX
from core.checkpoint.repository import Repository
from core.errors import ArchfitError
from core.ops import Load, Transfer

_INDEX = "model.safetensors.index.json"
# Vision towers, draft heads, rotary tables, and the scales of what stays unquantized.
_UNNEEDED = re.compile(
    r"(visual|mtp)\..*|.*rotary_emb\.inv_freq"
    r"|.*\.(weight_shape|input_scale|input_global_scale|[kv]_scale)"
)
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DTYPES = _FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32, "U8": torch.uint8}


@attrs.frozen
class _Entry:
    file: Path
    key: str
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def transfer(self, into: Tensor) -> Transfer:
        return Transfer(file=self.file, offset=self.offset, dtype=_DTYPES[self.dtype], into=into)


class CheckpointTensors:
    def __init__(self, repository: Repository, load: Load, device: torch.device) -> None:
        self._name, self._load, self._device = repository.name, load, device
        self._entries: dict[str, _Entry] = {}
        for file in _shards(repository):
            for name, entry in _read_header(file):
                if (first := self._entries.setdefault(name, entry)) is not entry:
                    raise ArchfitError(f"{name} is stored twice, in {first.file} and {file}")

    def check(self, parameters: list[Parameter]) -> None:
        """Before any byte moves: all that is needed is there, and nothing else that matters."""
        unused = set(self._entries)
        for parameter in parameters:
            for part in parameter.parts(self._entries.__contains__):
                self._entry(part)
                unused.discard(part.name)
        if _HEAD in unused:  # tied, and stored all the same
            unused.remove(_HEAD)
            if not _same_values(self._entries[_HEAD], self._entries[_EMBEDDING]):
                raise ArchfitError(
                    f"{self._name} has tie_word_embeddings set, but its {_HEAD} differs from "
                    "the embedding; to use that head, set it to false in config.json"
                )
        if strays := sorted(name for name in unused if not _UNNEEDED.fullmatch(name)):
            raise ArchfitError(
                f"{self._name} has {len(strays)} tensor(s) that its config gives no place, "
                f"such as {strays[0]}"
            )

    def read(self, parameter: Parameter) -> Tensor:
        field = parameter.field
        tensor = torch.empty(field.shape, dtype=field.dtype, device=self._device)
        rest, direct, views = tensor.view(-1), [], []
        for part in parameter.parts(self._entries.__contains__):
            entry = self._entry(part)
            if part.convert is None:
                view, rest = rest.tensor_split([math.prod(part.shape)])
                direct.append(entry.transfer(view))
            else:  # one at a time, so that little memory is taken besides
                stored = torch.empty(part.shape, dtype=_DTYPES[entry.dtype], device=self._device)
                self._load([entry.transfer(stored)])
                values = part.convert(stored)
                view, rest = rest.tensor_split([values.numel()])
                view.view(values.shape).copy_(values)
            views.append((entry, view))
        if direct:
            self._load(direct)
        # Asked of the whole first, as each answer waits for the device and a bank has many parts.
        if parameter.quantized and not _is_finite(tensor):
            entry = next(entry for entry, view in views if not _is_finite(view))
            raise ArchfitError(f"{entry.file}: {entry.key} holds a NaN or an infinity")
        return tensor

    def _entry(self, part: Stored) -> _Entry:
        entry = self._entries.get(part.name)
        if entry is None:
            module = part.name.rpartition(".")[0]
            beside = [name for name in self._entries if name.rpartition(".")[0] == module]
            stored = ", ".join(sorted(name.removeprefix(f"{module}.") for name in beside))
            hint = f"; {module} has {stored}, so the config may misdescribe it" * bool(stored)
            raise ArchfitError(f"{self._name} lacks the tensor {part.name}{hint}")
        if part.dtype is None and entry.dtype not in _FLOATS:
            raise ArchfitError(f"{entry.file}: {part.name} is {entry.dtype}, not a plain float")
        if part.dtype not in (None, _DTYPES.get(entry.dtype)):
            raise ArchfitError(f"{entry.file}: {part.name} is {entry.dtype}, not {part.dtype}")
        if entry.shape != part.shape and (entry.shape, part.shape) != ((1,), ()):
            raise ArchfitError(
                f"{entry.file}: {part.name} has shape {list(entry.shape)}, "
                f"but the config calls for {list(part.shape)}"
            )
        return entry


def _is_finite(tensor: Tensor) -> bool:
    """By reductions alone, which take no memory."""
    if tensor.dtype == torch.float8_e4m3fn:  # its NaNs, 0x7F and 0xFF, are the largest bytes
        signed, unsigned = tensor.view(torch.int8).amax(), tensor.view(torch.uint8).amax()
        return bool((signed < 0x7F) & (unsigned < 0xFF))
    return not tensor.is_floating_point() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _same_values(left: _Entry, right: _Entry) -> bool:
    with safe_open(left.file, "pt") as ours, safe_open(right.file, "pt") as theirs:
        a, b = ours.get_slice(left.key), theirs.get_slice(right.key)
        blocks = (slice(row, row + 1024) for row in range(0, right.shape[0], 1024))
        return left.shape == right.shape and all(torch.equal(a[rows], b[rows]) for rows in blocks)


def _shards(repository: Repository) -> Iterator[Path]:
    if single := repository.find("model.safetensors"):
        yield single
        return
    index = repository.read_json(_INDEX)
    if index is None:
        raise repository.lacks(f"model.safetensors or {_INDEX}")
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict):
        raise ArchfitError(f"the {_INDEX} of {repository.name} has no weight_map")
    for name in sorted({str(name) for name in weight_map.values()}):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ArchfitError(f"the {_INDEX} of {repository.name} points outside it, to {name}")
        if (shard := repository.find(name)) is None:
            raise repository.lacks(f"{name}, a shard that its index lists")
        yield shard


def _read_header(file: Path) -> Iterator[tuple[str, _Entry]]:
    try:
        # The library checks the header against the file, but does not tell offsets.
        with safe_open(file, framework="numpy"), file.open("rb") as raw:
            size = int.from_bytes(raw.read(8), "little")
            header = json.loads(raw.read(size))
    except (OSError, SafetensorError) as error:
        raise ArchfitError(f"{file} is not a whole safetensors file: {error}") from error
    header.pop("__metadata__", None)
    for name, info in header.items():
        offset = 8 + size + info["data_offsets"][0]
        yield PREFIX.sub("", name), _Entry(file, name, offset, info["dtype"], tuple(info["shape"]))
