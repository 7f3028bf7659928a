"""Where caches live, and writing files so that no reader sees a part of one."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

import platformdirs

from core.errors import warn_once


def cache_folder() -> Path:
    if chosen := os.environ.get("ARCHFIT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # Without a home folder platformdirs raises, or in older releases leaves the ~ in place.
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("archfit")).is_absolute():
            return folder
    warn_once("caches cannot be kept without a home folder; ARCHFIT_CACHE_DIR moves them")
    return _scratch_folder()


def give_triton_a_cache() -> None:
    """Give Triton a temporary cache folder if its own is not writable, or it cannot compile."""
    if "TRITON_CACHE_DIR" in os.environ:
        return
    folder = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"), ".triton", "cache")
    if not folder.is_relative_to("~"):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return
    warn_once(f"Triton's kernels cannot be kept in {folder}; TRITON_CACHE_DIR moves them")
    os.environ["TRITON_CACHE_DIR"] = str(_scratch_folder() / "triton")


@functools.cache
def _scratch_folder() -> Path:
    """A temporary folder that lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="archfit-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def write_whole(path: Path, data: bytes) -> None:
    """Write a file atomically, creating its folder. An OSError or a kill leaves it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder rather than a temporary file, which would not get the user's umask.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        with open(draft := Path(scratch, "draft"), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
