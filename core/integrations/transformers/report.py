"""What was replaced in a model and what was left."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping

import attrs

from core.selection.selection import Selection


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Report:
    replaced: Mapping[str, str]
    """A module's name -> its backend's."""

    left: Mapping[str, str]
    """A module's name -> why transformers still runs it. It lists all that have weights."""

    selection: Selection
    """Why each backend won."""

    def __str__(self) -> str:
        sections = (_section("replaced", self.replaced), _section("left", self.left))
        return "\n".join(line for section in sections for line in section)

    __repr__ = __str__


def _section(title: str, modules: Mapping[str, str]) -> Iterator[str]:
    """Modules with the same verdict share an entry, and layers are counted."""
    kinds: dict[str, Counter[str]] = {}
    for name, verdict in modules.items():
        kinds.setdefault(verdict, Counter())[re.sub(r"^.*?\.\d+\.", "", name)] += 1
    indent = " " * 14
    for verdict, counts in kinds.items():
        yield f"{title:<12}{verdict}"
        listing = ", ".join(f"{count}\xa0x\xa0{kind}" for kind, count in counts.items())
        lines = textwrap.wrap(listing, 100, initial_indent=indent, subsequent_indent=indent)
        yield from (line.replace("\xa0", " ") for line in lines)
