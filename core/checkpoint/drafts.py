"""The stored tensors of a draft head, found from headers alone so that a plan can ask for them.

Tools graft a head onto a checkpoint, sometimes beside an older copy. So unlike the model's own
tensors, each is taken from the file that the index names for it.
"""

from collections.abc import Iterable

from core.checkpoint.header import Entry, add_once
from core.checkpoint.quantization.names import PREFIX
from core.checkpoint.repository import Repository
from core.checkpoint.shards import files_by_key, weight_files
from core.errors import ArchfitError

DRAFT_PREFIX = "mtp."


class DraftValuesError(ArchfitError):
    """A tensor of the draft head holds values that cannot be used. The model itself may be fine."""


def draft_entries(repository: Repository) -> dict[str, Entry] | None:
    """The head's tensors by name, without a writer's prefix. None if the weights are not there."""
    # Files that are here come first, so that a cached model needs no answer from the hub.
    for name in sorted(
        weight_files(repository), key=lambda n: not (repository.folder / n).exists()
    ):
        if name.endswith(".json"):
            if (files := files_by_key(repository, name)) is not None:
                return _indexed(repository, {key: files[key] for key in filter(_is_draft, files)})
        elif (header := repository.header(name)) is not None:
            return _by_name(header)
    return None


def _indexed(repository: Repository, files: dict[str, str]) -> dict[str, Entry] | None:
    found: list[Entry] = []
    for file in sorted(set(files.values())):
        if (header := repository.header(file)) is None:
            return None
        found += (entry for entry in header if files.get(entry.key) == file)
    return _by_name(found)


def _is_draft(key: str) -> bool:
    return PREFIX.sub("", key).startswith(DRAFT_PREFIX)


def _by_name(header: Iterable[Entry]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for entry in header:
        if _is_draft(entry.key):
            add_once(entries, PREFIX.sub("", entry.key), entry)
    return entries
