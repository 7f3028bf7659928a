"""Reading a file that may not be what its name says."""

import codecs
import contextlib
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from core.errors import ArchfitError

MAX_JSON_BYTES = 100_000_000
"""The largest JSON file or safetensors header that is read, as in the safetensors library."""

NO_PICKLES = (
    "which is never loaded, as a pickle can run code; if you trust it, load it with transformers "
    "and call save_pretrained, which writes safetensors"
)
NO_GGUF = (
    "which is never loaded; take a release of the same model in safetensors at about that size: "
    "AWQ, compressed-tensors' W4A16 or NVFP4 for 4 bits, or compressed-tensors' FP8 for 8"
)
_IMPOSTORS = {
    rb"\Z": "is empty; download it again",
    rb"\0{16}": "starts with zeros, as an unfinished download does; download it again",
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull` to get the file itself",
    rb"(?i)\s*<(!doctype|html|head|body|\?xml)": "is a web page; download the file itself",
    rb"PK\x03\x04": f"is a zip archive, such as torch.save's pickle, {NO_PICKLES}",
    # The length of a safetensors header can start with the same two bytes.
    rb"(?s)\x80[\x02-\x05](?!..\0{4}\s*\{)": f"is a pickle, {NO_PICKLES}",
    rb"GGUF": f"is a GGUF file, {NO_GGUF}",
}


def is_present(path: Path) -> bool:
    """Whether the file exists.

    Anything else at that path is an error, because ignoring it could change the model.
    """
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        if not path.is_symlink():
            return False
        raise ArchfitError(
            f"{path} is a link to {path.readlink()}, which does not exist; download it again, or "
            "if it was copied from the hub's cache, copy with `cp -rL`"
        ) from None
    except OSError as error:
        raise _unreadable(path, error) from error
    if not stat.S_ISREG(mode):  # Opening a pipe would block for ever.
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
        raise ArchfitError(f"{path} is {kind}, not a file")
    return True


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """Open a file, and yield it with its size.

    Refuses what a bad download leaves in a file's place, such as a Git LFS pointer.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
            for signature, problem in _IMPOSTORS.items():
                if re.match(signature, start):
                    raise ArchfitError(f"{path} {problem}")
            file.seek(0)
            yield file, os.fstat(file.fileno()).st_size
    except OSError as error:
        raise _unreadable(path, error) from error


def read_whole(path: Path) -> bytes:
    with opened(path) as (file, size):
        if size > MAX_JSON_BYTES:
            raise ArchfitError(f"{path} has {size:,} bytes, and the limit is {MAX_JSON_BYTES:,}")
        return file.read(size)


def read_text(path: Path) -> str:
    return decode_text(read_whole(path), path)


def decode_text(content: bytes, path: Path) -> str:
    """Decode a file as UTF-8, or as UTF-16 if it has that BOM, which Windows editors write."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArchfitError(f"{path} cannot be read as text: {error}") from error


def parse_object(text: str | bytes, origin: str, unique_keys: bool) -> dict[str, Any]:
    """Parse a JSON object. Bytes may have a BOM, or be UTF-16."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise ArchfitError(f"{origin} has the key {key!r} more than once")
        return values

    try:
        content = json.loads(text, object_pairs_hook=without_repeats if unique_keys else None)
    except RecursionError:
        raise ArchfitError(f"{origin} cannot be read as JSON: it is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ArchfitError(f"{origin} cannot be read as JSON: {error}") from error
    except ValueError as error:  # Python's limit on the digits of an int
        raise ArchfitError(f"{origin} cannot be read as JSON: a number is too long") from error
    if not isinstance(content, dict):
        raise ArchfitError(f"{origin} must hold a JSON object")
    return content


def _unreadable(path: Path, error: OSError) -> ArchfitError:
    return ArchfitError(f"{path} cannot be read: {error.strerror}")
