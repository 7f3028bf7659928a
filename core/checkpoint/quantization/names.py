"""The names of modules, as quantization configs list them and as a checkpoint stores them."""

import fnmatch
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable

from core.checkpoint.config import Config
from core.checkpoint.repository import Repository
from core.checkpoint.shards import INDEX, SINGLE

PREFIX = re.compile(r"^((model|language_model|backbone)\.)+")
"""What writers put before the language model's own names."""

_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_NESTED_REPEAT = re.compile(r"\([^()*+]*[*+][^()]*\)+[*+{]")
"""Finds patterns like `(.*)*`, which take exponential time on a name that they do not match."""


class Modules:
    """A list of modules as names, globs and "re:" patterns, under any of the writers' prefixes.

    A name matches whole components, so "mlp.gate" is the router and not "mlp.gate_proj". It also
    covers the modules inside it, unless `exact` is set. A layer's "experts" always covers them.
    """

    def __init__(self, entries: Iterable[str], origin: Config, exact: bool = False) -> None:
        self._exact = exact
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        self._experts: dict[str | None, set[int]] = defaultdict(set)
        globs: list[str] = []
        # Early ModelOpt exports of Nemotron-H put a second prefix before its own.
        for entry in (each.replace("model.layers.backbone.", "backbone.") for each in entries):
            if expert := re.search(r"experts\W+(\d{1,9})", entry):
                self._experts[_layer_of(entry)].add(int(expert[1]))
            if entry.startswith("re:"):
                self._patterns.append(_compile(entry, origin))
            elif set(entry) & set("*?["):
                globs += [entry, f"{entry}.*", entry.removesuffix(".*")]
            else:
                self._names.add(PREFIX.sub("", entry).strip("."))
        if globs:
            self._patterns.append(re.compile("|".join(map(fnmatch.translate, globs))))

    def closeness(self, module: str) -> int:
        """How specifically the list names a module.

        It is 0 for no match and 1 for a pattern. For a name it grows with the components that
        match.
        """
        parts = module.split(".")
        for size in range(len(parts) if self._names else 0, 0, -1):
            runs = [parts[i : i + size] for i in range(len(parts) - size + 1)]
            if self._exact:
                runs = runs[:1] if size == len(parts) or parts[size - 1] == "experts" else []
            if not self._names.isdisjoint(map(".".join, runs)):
                return 1 + size
        prefixes = ("", "language_model.") if module == "lm_head" else _PREFIXES
        return int(any(p.match(prefix + module) for p in self._patterns for prefix in prefixes))

    def experts_named(self, module: str) -> set[int]:
        """The indices of the experts in `module` that some entry may single out."""
        return self._experts[None] | self._experts[_layer_of(module)]


def tensor_names(repository: Repository) -> set[str]:
    """The stored tensors' names without a prefix, from the index or a lone file's header."""
    if (repository.folder / SINGLE).is_file() or (index := repository.read_json(INDEX)) is None:
        keys = repository.tensor_keys(SINGLE)
    else:
        listed = index.get("weight_map")
        keys = list(listed) if isinstance(listed, dict) else []
    return {PREFIX.sub("", key) for key in keys}


def _compile(entry: str, origin: Config) -> re.Pattern[str]:
    try:
        pattern = re.compile(entry.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise origin.refusal(f"{reprlib.repr(entry)} is no regular expression: {error}") from error
    if _NESTED_REPEAT.search(entry):
        raise origin.refusal(f"{entry!r} repeats a repetition, which is not supported")
    return pattern


def _layer_of(name: str) -> str | None:
    found = re.search(r"layers\\?\.(\d+)\\?\.", name)
    return found[1] if found else None
