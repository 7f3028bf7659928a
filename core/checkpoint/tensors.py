"""Which bytes of which safetensors file make up each parameter."""

import contextlib
import functools
import gc
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from core.checkpoint.drafts import DRAFT_PREFIX, draft_entries
from core.checkpoint.header import DTYPES, FLOATS, Entry, add_once, read_header
from core.checkpoint.parameters import Parameter, Stored
from core.checkpoint.quantization.names import PREFIX
from core.checkpoint.repository import Repository
from core.checkpoint.shards import find_shards
from core.errors import ArchfitError

_OTHER_MODELS = (
    *("visual.", "vision_tower.", "vision_embedder.", "embed_vision.", "multi_modal_projector."),
    *("audio_tower.", "embed_audio.", DRAFT_PREFIX),
)
"""Prefixes of vision and audio towers and of draft heads, which are no part of the model.

Tools graft them onto a checkpoint, sometimes beside an older copy.
"""

_UNNEEDED = re.compile(
    r"""
      (layers\.\d+\.self_attn\.)? rotary_emb\.((original_)?inv_freq|cos_cached|sin_cached)
    | (layers\.\d+\..+|lm_head)\.(  # if weight-only
          weight_shape | input_scale | input_global_scale | activation_scale | qscale_act
      )
    | layers\.\d+\.(self_attn|mixer)\.(  # for a quantized KV cache
          (attn\.)? ([qkv]|kv|prob|prob_output)_(scale|zero_point)
        | ([qkv]|qkv)_proj\.([qkv]_scale|[kv]_bias|output_scale)
      )
    """,
    re.VERBOSE,
)
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"
_RENAMED = {
    "embeddings.weight": _EMBEDDING,
    "embedding.weight": _EMBEDDING,
    "norm_f.weight": "norm.weight",
}
"""Mamba's names for the tensors outside the layers, and the usual ones that they are read as."""


class Part(NamedTuple):
    stored: Stored
    entry: Entry

    @property
    def offset(self) -> int:
        """The position in the file of the first byte that is read."""
        region, entry = self.stored.region, self.entry
        return (
            entry.offset + region.first * DTYPES[entry.dtype].itemsize if region else entry.offset
        )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would double the time spent on a MoE's 100,000 tensors.

    They form no cycles for it to find.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CheckpointTensors:
    @_collector_paused()
    def __init__(self, repository: Repository) -> None:
        self._repository, self._name = repository, repository.name
        self._entries: dict[str, Entry] = {}
        self._parts: dict[Parameter, list[Part]] = {}
        self._implied: dict[Parameter, list[Part]] = {}
        self._tied_head: Entry | None = None
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        for file in find_shards(repository):
            self._stamps[file] = _stamp(file)
            for entry in read_header(file):
                name = PREFIX.sub("", entry.key)
                name = _RENAMED.get(name, name)
                if not name.startswith(_OTHER_MODELS):
                    add_once(self._entries, name, entry)

    @property
    def entries(self) -> dict[str, Entry]:
        """The stored tensors by name, without a prefix. Deleting one makes `check` ignore it."""
        return self._entries

    @_collector_paused()
    def check(self, parameters: list[Parameter]) -> None:
        """Refuse a checkpoint that lacks a tensor or has an unexpected one, before any is read."""
        wanted = {parameter: parameter.parts(self._is_stored) for parameter in parameters}
        names = {stored.name for parts in wanted.values() for stored in parts}
        unused = self._entries.keys() - names
        is_tied = _EMBEDDING in names and not any(name.startswith("lm_head.") for name in names)
        if is_tied and _HEAD in unused:  # a writer may keep either name of a shared tensor
            self._entries.setdefault(_EMBEDDING, self._entries[_HEAD])
        for parameter, parts in wanted.items():
            self._parts[parameter] = self._match(parameter, parts)
            unused.difference_update(stored.name for stored, _ in self.implied_by(parameter))
        if _HEAD in unused and _EMBEDDING in names:
            unused.remove(_HEAD)
            if (embedding := self._entries[_EMBEDDING]) is not self._entries[_HEAD]:
                self._tied_head = _entry(self._entries, Stored(_HEAD, embedding.shape), self._name)
        if strays := [name for name in unused if not _UNNEEDED.fullmatch(name)]:
            raise ArchfitError(
                f"{self._name} has {len(strays)} tensor(s) that its config gives no place, "
                f"such as {min(strays)} in {self._entries[min(strays)].file.name}"
            )

    def locate(self, parameter: Parameter) -> list[Part]:
        if parameter not in self._parts:
            parts = parameter.parts(self._is_stored)
            self._parts[parameter] = self._match(parameter, parts)
        return self._parts[parameter]

    def implied_by(self, parameter: Parameter) -> list[Part]:
        if parameter not in self._implied:
            parts = parameter.implied(self._is_stored)
            self._implied[parameter] = self._match(parameter, parts)
        return self._implied[parameter]

    def tied_copy_of(self, parameter: Parameter) -> Part | None:
        """For a tied embedding, the separate `lm_head` that `check` found.

        The two must be equal.
        """
        for stored, _ in self.locate(parameter)[:1]:
            if self._tied_head and stored.name == _EMBEDDING:
                return Part(stored, self._tied_head)
        return None

    def require_unchanged(self) -> None:
        """Refuse a file that changed since its header was read, as its offsets may be stale."""
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise ArchfitError(f"{file} changed while it was being loaded")

    def _holding(self, name: str) -> Mapping[str, Entry]:
        return self._drafts if name.startswith(DRAFT_PREFIX) else self._entries

    def _is_stored(self, name: str) -> bool:
        return name in self._holding(name)

    @functools.cached_property
    def _drafts(self) -> Mapping[str, Entry]:
        """The draft head's tensors, which are not looked at unless a parameter asks for one."""
        return draft_entries(self._repository) or {}

    def _match(self, parameter: Parameter, parts: list[Stored]) -> list[Part]:
        try:
            return [
                Part(part, _entry(self._holding(part.name), part, self._name)) for part in parts
            ]
        except ArchfitError as error:
            raise parameter.contradiction(str(error)) from None


def require_stored(entries: Mapping[str, Entry], parameters: list[Parameter], owner: str) -> None:
    """Refuse entries that lack a tensor of the parameters, or have it in another shape or dtype."""
    is_stored = entries.__contains__
    for parameter in parameters:
        for part in (*parameter.parts(is_stored), *parameter.implied(is_stored)):
            _entry(entries, part, owner)


def _entry(entries: Mapping[str, Entry], part: Stored, owner: str) -> Entry:
    entry = entries.get(part.name)
    if entry is None:
        module = part.name.rpartition(".")[0]
        beside = [name for name in entries if name.rpartition(".")[0] == module]
        stored = ", ".join(sorted(name.removeprefix(f"{module}.") for name in beside))
        hint = f"; {module} has {stored}, so the config may misdescribe it" * bool(stored)
        raise ArchfitError(f"{owner} lacks the tensor {part.name}{hint}")
    usual = [part.dtype] if part.dtype else FLOATS.values()
    if (dtype := DTYPES.get(entry.dtype)) not in usual and dtype not in part.other_dtypes:
        wanted = part.dtype or "a plain float"
        raise ArchfitError(
            f"{entry.file}: {part.name} is {entry.dtype}, but the config calls for {wanted}"
        )
    # Writers give a scalar any number of axes.
    if entry.shape != (shape := part.whole_shape) and (shape or math.prod(entry.shape) != 1):
        raise ArchfitError(
            f"{entry.file}: {part.name} has shape {list(entry.shape)}, "
            f"but the config calls for {list(shape)}"
        )
    return entry


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
