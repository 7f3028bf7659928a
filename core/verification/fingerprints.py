"""Detecting whether code has changed, with as few system calls as possible."""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator

from core.discovery.toolchain import installed_version

_LARGEST_READ = 2**20


class Fingerprints:
    """Caches versions and hashes, so an instance must not outlive the selection that it serves."""

    def __init__(self) -> None:
        self.version = functools.cache(installed_version)
        self.digest = functools.cache(_digest)
        self._stamp = functools.cache(self._take_stamp)

    def stamps(self, files: Iterable[str]) -> dict[str, str]:
        """Return a stamp for each package, which is given by its main file."""
        return {file: self._stamp(file) for file in sorted(files)}

    def _take_stamp(self, file: str) -> str:
        """Stamp an installed package by its main file's time, and any other by its contents.

        An installer rewrites all of a package's files at once, but a checkout is edited in place.
        """
        if "site-packages" not in file and "dist-packages" not in file:
            return self.digest(file.removesuffix(f"{os.sep}__init__.py"))
        try:
            return str(os.stat(file).st_mtime_ns)
        except OSError:
            return "gone"


def roots(module: str) -> list[str]:
    """The folders of the package that an imported module is in, or else its file."""
    package = sys.modules.get(module.partition(".")[0])
    return list(getattr(package, "__path__", None) or [getattr(package, "__file__", None) or ""])


def sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _digest(root: str) -> str:
    lines = (f"{file.removeprefix(root)} {_contents(file)}" for file in sorted(_files(root)))
    return sha("\n".join(lines).encode(errors="replace"))


def _files(top: str) -> Iterator[str]:
    if os.path.isfile(top):
        yield top
    for folder, children, names in os.walk(top):
        children[:] = [name for name in children if name != "__pycache__" and name[0] != "."]
        yield from (os.path.join(folder, name) for name in names)


def _contents(path: str) -> str:
    """Hash a file. For a large one, use its size and times instead: no installer can set ctime."""
    try:
        with open(path, "rb", buffering=0) as file:
            if (stat := os.fstat(file.fileno())).st_size > _LARGEST_READ:
                return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            return sha(file.read(stat.st_size))
    except OSError:
        return "unreadable"
