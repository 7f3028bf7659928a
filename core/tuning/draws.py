"""A draw is one run's plans: a document, with its SHA-256 and fingerprint in files beside it."""

import hashlib
import re
from pathlib import Path

from core.errors import ArchfitError
from core.storage import write_whole
from core.tuning.document import DamagedError, Document, fingerprint


def write_draw(document: Document, folder: Path) -> Path:
    """Write a draw under a name that includes its hash, so that it replaces no other."""
    data, identity = document.encode(), document.identity
    digest = hashlib.sha256(data).hexdigest()
    card = "-".join(re.findall(r"[a-z0-9]+", identity["gpu"].lower()))
    path = folder / f"{identity['backend']}-{card}-{digest[:8]}.json"
    try:
        write_whole(_beside(path, "sha256"), f"{digest}  {path.name}\n".encode())
        write_whole(_beside(path, "fingerprint"), f"{fingerprint(identity)}\n".encode())
        write_whole(path, data)
    except OSError as error:
        raise ArchfitError(f"cannot write {path}: {error.strerror}") from error
    return path


def read_draw(path: Path) -> Document:
    """Read and check a draw. Errors call the file "it", so that the caller can name it."""
    data = _read(path).replace(b"\r\n", b"\n")  # git may check it out with CRLF.
    if _stated(path, "sha256") != (digest := hashlib.sha256(data).hexdigest()):
        raise DamagedError(f"its SHA-256 is {digest}, which {path.name}.sha256 does not state")
    document = Document.decode(data)
    if _stated(path, "fingerprint") != (own := fingerprint(document.identity)):
        raise DamagedError(
            f"its fingerprint is {own}, which {path.name}.fingerprint does not state"
        )
    return document


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")


def _stated(path: Path, suffix: str) -> str:
    return next(iter(_read(_beside(path, suffix)).decode(errors="replace").split()), "")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DamagedError(f"{path.name} cannot be read ({error.strerror})") from error
