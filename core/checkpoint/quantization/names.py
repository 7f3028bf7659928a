"""The lists of modules in quantization configs."""

import fnmatch
import re
from collections.abc import Iterable

from core.checkpoint.config import Config

PREFIX = re.compile(r"^((model|language_model)\.)+")
"""What writers put before the language model's own names."""

_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")


class Modules:
    """Names, globs and "re:" patterns, under any prefix. Each also covers the modules inside.

    A name matches whole parts only, so "mlp.gate" is the router and not "mlp.gate_proj".
    """

    def __init__(self, entries: Iterable[str], origin: Config) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        self.experts: set[int] = set()
        """Those that an entry singles out."""

        for entry in entries:
            self.experts.update(map(int, re.findall(r"experts\W+(\d+)", entry)))
            try:
                if entry.startswith("re:"):
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
                elif set(entry) & set("*?["):
                    globs = (entry, f"{entry}.*", entry.removesuffix(".*"))
                    self._patterns.append(re.compile("|".join(map(fnmatch.translate, globs))))
                else:
                    self._names.add(PREFIX.sub("", entry).strip("."))
            except re.error as error:
                raise origin.refusal(f"{entry!r} is no regular expression: {error}") from error

    def closeness(self, module: str) -> int:
        """0 if it is not listed, 1 by a pattern, and more the more of its name an entry gives."""
        parts = module.split(".")
        for size in range(len(parts), 0, -1):
            runs = (".".join(parts[i : i + size]) for i in range(len(parts) - size + 1))
            if not self._names.isdisjoint(runs):
                return 1 + size
        prefixes = ("", "language_model.") if module == "lm_head" else _PREFIXES
        return int(any(p.match(prefix + module) for p in self._patterns for prefix in prefixes))
