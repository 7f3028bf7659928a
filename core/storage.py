"""Where caches live, and reading and writing files so that no reader sees a part of one."""

import os
import tempfile
from pathlib import Path

import platformdirs

_PIECE_BYTES = 2**16


def cache_folder() -> Path:
    chosen = os.environ.get("ARCHFIT_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("archfit")


def read_whole(path: str) -> bytes:
    """With fewer system calls than `open` makes, which are slow in a sandbox."""
    handle = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        return b"".join(iter(lambda: os.read(handle, _PIECE_BYTES), b""))
    finally:
        os.close(handle)


def write_whole(path: Path, data: bytes) -> None:
    """Makes the folder too. After an OSError, or a kill, the file is as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder rather than a temporary file, which would not get the user's umask.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        with open(draft := Path(scratch, "draft"), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
