"""How many of the host's cores, and how much more of its memory, this process can take."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""The files of the limit and the usage, and the counters' prefix, by cgroup controller.

cgroup v2 leaves the controller's name empty.
"""


def available_host_bytes() -> int:
    """Return the available memory, within cgroup limits, which can be far below the machine's."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headrooms()]))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _cgroup_headrooms() -> Iterator[int]:
    """Yield the room under the limit of the process's cgroup, and of each one that contains it."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:  # not on Linux
        return
    for _, controller, path in (line.split(":", 2) for line in lines):
        group = PurePosixPath(path.lstrip("/"))
        for each in (group, *group.parents) if controller in _FILES else ():
            # Files can be missing, since a container sees only its own part of the tree. An
            # unlimited group has "max" for a number.
            with contextlib.suppress(OSError, ValueError):
                yield _headroom(_MOUNT / controller / each, *_FILES[controller])


def _headroom(folder: Path, limit: str, usage: str, prefix: str) -> int:
    """Return a cgroup's free bytes plus its page cache, which counts as used but can be freed."""
    free = int((folder / limit).read_text()) - int((folder / usage).read_text())
    counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    return free + sum(int(counters.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
