"""Installed distributions. Every selection reads them, and `importlib.metadata` is slow at it."""

import os
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from core.storage import read_whole

_NAME, _VERSION = (re.compile(rf"(?mi)^{field}: *(\S+)") for field in ("Name", "Version"))


def declaring(group: str) -> Iterator[metadata.Distribution]:
    """Every copy on sys.path of each distribution that may have entry points in the group."""
    for entry in sys.path:
        try:
            names = os.listdir(entry or ".")
        except NotADirectoryError:  # an archive
            yield from metadata.distributions(path=[entry])
            continue
        except (OSError, ValueError):
            continue
        for name in names:
            if name.lower().endswith((".dist-info", "egg-info")):
                folder = os.path.join(entry, name)
                if group.encode() in _read(f"{folder}/entry_points.txt"):
                    yield metadata.PathDistribution(Path(folder))


def name_and_version(distribution: metadata.Distribution) -> tuple[str | None, str | None]:
    """Without parsing the rest of its metadata."""
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    name, version = _NAME.search(text), _VERSION.search(text)
    return name and name[1], version and version[1]


def _read(path: str) -> bytes:
    try:
        return read_whole(path)
    except OSError:
        return b""
