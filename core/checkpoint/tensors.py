"""Which bytes of which safetensors file make up each parameter."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from core.checkpoint.header import DTYPES, FLOATS, Entry, read_header
from core.checkpoint.parameters import Parameter, Stored
from core.checkpoint.quantization.names import PREFIX
from core.checkpoint.repository import Repository
from core.errors import ArchfitError

_INDEX = "model.safetensors.index.json"
# Vision towers, draft heads, rotary tables, and the scales of what stays unquantized.
_UNNEEDED = re.compile(
    r"(visual|mtp)\..*|.*rotary_emb\.inv_freq"
    r"|.*\.(weight_shape|input_scale|input_global_scale|[kv]_scale)"
)
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


class Part(NamedTuple):
    stored: Stored
    entry: Entry


class CheckpointTensors:
    def __init__(self, repository: Repository) -> None:
        self._name = repository.name
        self._entries: dict[str, Entry] = {}
        self._parts: dict[Parameter, list[Part]] = {}
        self._tied_head: Entry | None = None
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        for file in _shards(repository):
            self._stamps[file] = _stamp(file)
            for entry in read_header(file):
                name = PREFIX.sub("", entry.key)
                if (first := self._entries.setdefault(name, entry)) is not entry:
                    raise ArchfitError(f"{name} is stored twice, in {first.file} and {file}")

    def check(self, parameters: list[Parameter]) -> None:
        """Before any byte moves: all that is needed is there, and nothing else that matters."""
        unused = set(self._entries)
        for parameter in parameters:
            unused.difference_update(stored.name for stored, _ in self.locate(parameter))
        if _HEAD in unused:  # tied, and stored all the same
            unused.remove(_HEAD)
            self._tied_head = self._entry(Stored(_HEAD, self._entries[_EMBEDDING].shape))
        if strays := sorted(name for name in unused if not _UNNEEDED.fullmatch(name)):
            raise ArchfitError(
                f"{self._name} has {len(strays)} tensor(s) that its config gives no place, "
                f"such as {strays[0]}"
            )

    def locate(self, parameter: Parameter) -> list[Part]:
        if parameter not in self._parts:
            wanted = parameter.parts(self._entries.__contains__)
            self._parts[parameter] = [Part(stored, self._entry(stored)) for stored in wanted]
        return self._parts[parameter]

    def twin_of(self, parameter: Parameter) -> Entry | None:
        """A second copy that `check` has found, which must hold the same values."""
        return self._tied_head if self.locate(parameter)[0].stored.name == _EMBEDDING else None

    def require_unchanged(self) -> None:
        """Offsets are only good for the file whose header gave them."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise ArchfitError(f"{file} changed while it was being loaded")

    def _entry(self, part: Stored) -> Entry:
        entry = self._entries.get(part.name)
        if entry is None:
            module = part.name.rpartition(".")[0]
            beside = [name for name in self._entries if name.rpartition(".")[0] == module]
            stored = ", ".join(sorted(name.removeprefix(f"{module}.") for name in beside))
            hint = f"; {module} has {stored}, so the config may misdescribe it" * bool(stored)
            raise ArchfitError(f"{self._name} lacks the tensor {part.name}{hint}")
        if part.dtype is None and entry.dtype not in FLOATS:
            raise ArchfitError(f"{entry.file}: {part.name} is {entry.dtype}, not a plain float")
        if part.dtype not in (None, DTYPES.get(entry.dtype)):
            raise ArchfitError(f"{entry.file}: {part.name} is {entry.dtype}, not {part.dtype}")
        if entry.shape != part.shape and (entry.shape, part.shape) != ((1,), ()):
            raise ArchfitError(
                f"{entry.file}: {part.name} has shape {list(entry.shape)}, "
                f"but the config calls for {list(part.shape)}"
            )
        return entry


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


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
