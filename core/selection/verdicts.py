"""Verdicts on disk: a file for each, named after everything that it depends on."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import platformdirs
import torch

from core.device import Device
from core.device.detect import driver_version
from core.ops import Request
from core.selection.discovery import Offer
from core.selection.toolchain import installed_version, needs

FORMAT_VERSION = 1

_log = logging.getLogger("archfit")
_CORE = Path(__file__).parents[1]
_LARGEST_READ = 2**20
_COMPILER_VARIABLES = ("TRITON_INTERPRET", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


@attrs.frozen(kw_only=True)
class Job:
    """One trial of one backend."""

    backend: str
    request: Request
    """As the backend gets to see it."""

    max_batch: int
    captured: bool
    """Whether it tries CUDA graphs, or else eager calls."""


@attrs.frozen
class Verdict:
    failure: str | None
    lasting: bool = True
    """False for a failure that says nothing about the next attempt."""


def cache_folder() -> Path:
    chosen = os.environ.get("ARCHFIT_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("archfit")


class VerdictCache:
    """Files are replaced whole, so processes need no lock. One that cannot be read is a miss."""

    def __init__(self, device: Device) -> None:
        self._device = device
        card = re.sub(r"\W+", "-", f"{device.name} {device.arch}")
        self._folder = cache_folder() / "verdicts" / f"v{FORMAT_VERSION}" / card
        self._circumstances: dict[tuple[str, str], dict[str, Any]] = {}
        self._digests: dict[str, str] = {}
        self._versions: dict[str, str | None] = {}
        self._has_warned = False

    def get(self, offer: Offer, job: Job) -> Verdict | None:
        if not os.path.isdir(f"{self._folder}/{offer.name}"):  # which spares hashing its code
            return None
        path, identity = self._locate(offer, job)
        with contextlib.suppress(OSError, ValueError):
            match json.loads(path.read_bytes()):
                case {"failure": str() | None as failure, "imported": dict(imported), **rest}:
                    if rest.get("identity") == identity and imported == self._stamps(imported):
                        return Verdict(failure)
        return None

    def put(self, offer: Offer, job: Job, verdict: Verdict, imported: Iterable[str]) -> None:
        """`imported` has the main file of each package that the trial came to use."""
        path, identity = self._locate(offer, job)
        record = {
            "format_version": FORMAT_VERSION,
            "failure": verdict.failure,
            "identity": identity,
            "imported": self._stamps(imported),
        }
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, path.name)
                draft.write_text(json.dumps(record, indent=2))
                draft.replace(path)
        except OSError as error:
            if not self._has_warned:
                _log.warning("verdicts cannot be kept (%s); ARCHFIT_CACHE_DIR moves them", error)
            self._has_warned = True

    def clear(self) -> None:
        """Other devices keep theirs."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _locate(self, offer: Offer, job: Job) -> tuple[Path, dict[str, Any]]:
        if (key := (offer.op, offer.name)) not in self._circumstances:
            self._circumstances[key] = self._describe(offer)
        trial = attrs.asdict(job, recurse=False) | {"request": repr(job.request)}
        identity = self._circumstances[key] | trial
        name = _sha(json.dumps(identity, sort_keys=True).encode())
        return self._folder.joinpath(offer.name, f"{name}.json"), identity

    def _describe(self, offer: Offer) -> dict[str, Any]:
        device, entry = self._device, offer.entry_point
        # The references and the trials themselves decide a verdict too.
        code = [
            str(_CORE / "ops"),
            str(_CORE / "testing"),
            *(_roots(entry.module) if entry else ()),
        ]
        return {
            "device": [device.name, device.arch, device.multiprocessors, device.shared_memory],
            "toolchain": {
                "python": f"{platform.python_version()} on {platform.machine()}",
                "torch": str(torch.__version__),
                "driver": driver_version() if device.is_gpu else None,
                **{need.name: self._version(need.name) for need in needs(offer.backend, device)},
                **{name: os.environ[name] for name in _COMPILER_VARIABLES if name in os.environ},
            },
            "code": [self._digest(root) for root in code],
        }

    def _version(self, distribution: str) -> str | None:
        if distribution not in self._versions:
            self._versions[distribution] = installed_version(distribution)
        return self._versions[distribution]

    def _stamps(self, files: Iterable[str]) -> dict[str, str]:
        """An installed package has all its files rewritten at once. Others are edited in place."""
        stamps = {}
        for file in sorted(files):
            if re.search(r"(site|dist)-packages", file):
                stamps[file] = str(os.stat(file).st_mtime_ns) if os.path.exists(file) else "gone"
            else:
                stamps[file] = self._digest(file.removesuffix(f"{os.sep}__init__.py"))
        return stamps

    def _digest(self, root: str) -> str:
        if root not in self._digests:
            lines = (f"{file.removeprefix(root)} {_fingerprint(file)}" for file in _files(root))
            self._digests[root] = _sha("\n".join(lines).encode(errors="replace"))
        return self._digests[root]


def _roots(module: str) -> list[str]:
    """The folders of the package that an imported module is in, or else its file."""
    package = sys.modules.get(module.partition(".")[0])
    return list(getattr(package, "__path__", None) or [getattr(package, "__file__", None) or ""])


def _files(top: str) -> list[str]:
    files = [top] if os.path.isfile(top) else []
    for folder, children, names in os.walk(top):
        children[:] = [name for name in children if name != "__pycache__" and name[0] != "."]
        files += [os.path.join(folder, name) for name in names]
    return sorted(files)


def _fingerprint(path: str) -> str:
    """The contents; or for a large binary its times, of which no installer can set ctime."""
    try:
        with open(path, "rb", buffering=0) as file:
            if (stat := os.fstat(file.fileno())).st_size > _LARGEST_READ:
                return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            return _sha(file.read())
    except OSError:
        return "unreadable"


def _sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
