"""Which files hold a checkpoint's weights, by transformers' rules.

A lone file comes before an index. An index only names files: their headers say what is in them.
"""

import re
import reprlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from core.checkpoint.files import NO_GGUF, NO_PICKLES
from core.checkpoint.repository import ADAPTER, Repository, adapter_refusal
from core.errors import ArchfitError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_OUTSIDE = re.compile(r"^/|^[A-Za-z]:|\\|(^|/)\.\.(/|$)")  # on Windows too
_NO_NAME = re.compile(r"^$|[\0-\x1f\ud800-\udfff]")
_NEAR_MISSES = {
    r"model.*-of-\d+\.safetensors": (
        f"so download the index too, or if that file is the whole model, rename it to {SINGLE}"
    ),
    r"(?!training_args|optimizer|scheduler|rng_state).*\.(bin|pt|pth|ckpt|pkl)": NO_PICKLES,
    r".*\.gguf": NO_GGUF,
    r"(?!adapter).*\.safetensors": (
        f"so if that is the whole model, with transformers' tensor names, rename it to {SINGLE}"
    ),
}


def find_shards(repository: Repository) -> Iterator[Path]:
    """Yield the shards lazily, so that a damaged one is refused before the next is downloaded."""
    if repository.find(ADAPTER):
        raise adapter_refusal(repository.name)
    for name in (names := weight_files(repository)):
        if name.endswith(".json"):
            if (files := files_by_key(repository, name)) is not None:
                return _listed(repository, sorted(set(files.values())))
        elif single := repository.find(name):
            return iter([single])
    raise ArchfitError(f"{repository.lacks(' or '.join(names))}{_advice(repository.folder)}")


def weight_files(repository: Repository) -> list[str]:
    """The names that a lone file or an index may have. The first that exists counts."""
    config = repository.read_json("config.json") or {}
    if (chosen := config.get("transformers_weights")) is None:
        return [SINGLE, INDEX]
    return [_inside(chosen, f"the config.json of {repository.name}")]


def files_by_key(repository: Repository, index: str) -> dict[str, str] | None:
    """The file that the index names for each tensor, if there is such an index."""
    if (content := repository.read_json(index, unique_keys=True)) is None:
        return None
    origin, weight_map = f"the {index} of {repository.name}", content.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ArchfitError(f"{origin} has no weight_map that lists tensors and their files")
    for key, name in weight_map.items():
        if not isinstance(name, str):
            raise ArchfitError(f"{origin} gives {reprlib.repr(name)} as the file of {key}")
    checked = {name: _inside(name, origin) for name in set(weight_map.values())}
    return {key: checked[name] for key, name in weight_map.items()}


def _listed(repository: Repository, names: list[str]) -> Iterator[Path]:
    for name in names:
        if (shard := repository.find(name)) is None:
            raise repository.lacks(f"{name}, a shard that its index lists")
        yield shard


def _inside(name: object, origin: str) -> str:
    """Return a file's name, or refuse one that points outside the folder.

    Only the name is checked, since the hub's cache links each file to one outside the folder.
    """
    if not isinstance(name, str) or _NO_NAME.search(name):
        raise ArchfitError(f"{origin} has {reprlib.repr(name)} in place of a file's name")
    if _OUTSIDE.search(name):
        raise ArchfitError(f"{origin} points outside the folder, to {name}")
    return str(PurePosixPath(name))


def _advice(folder: Path) -> str:
    names = sorted(path.name for path in folder.glob("[!.]*"))
    for pattern, advice in _NEAR_MISSES.items():
        if found := next(filter(re.compile(pattern).fullmatch, names), None):
            return f"; it has {found}, {advice}"
    return "; weights are read from safetensors only"
