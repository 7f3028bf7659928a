"""Verdicts on disk: a file for each, named after everything that it depends on."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import sys
import tempfile
from importlib.util import find_spec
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
        self._folder = cache_folder() / "verdicts" / f"v{FORMAT_VERSION}"
        self._circumstances: dict[tuple[str, str], dict[str, Any]] = {}
        self._digests: dict[Path, str] = {}
        self._versions: dict[str, str | None] = {}
        self._has_warned = False

    def get(self, offer: Offer, job: Job) -> Verdict | None:
        if not os.path.isdir(f"{self._folder}/{offer.name}"):  # which spares hashing its code
            return None
        path, identity = self._locate(offer, job)
        with contextlib.suppress(OSError, ValueError):
            match json.loads(path.read_bytes()):
                case {"identity": stored, "failure": str() | None as failure} if stored == identity:
                    return Verdict(failure)
        return None

    def put(self, offer: Offer, job: Job, verdict: Verdict) -> None:
        path, identity = self._locate(offer, job)
        record = {"format_version": FORMAT_VERSION, "identity": identity}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, path.name)
                draft.write_text(json.dumps(record | {"failure": verdict.failure}, indent=2))
                draft.replace(path)
        except OSError as error:
            if not self._has_warned:
                _log.warning("verdicts cannot be kept (%s); ARCHFIT_CACHE_DIR moves them", error)
            self._has_warned = True

    def forget(self, offer: Offer, job: Job) -> None:
        with contextlib.suppress(OSError):
            self._locate(offer, job)[0].unlink()

    def _locate(self, offer: Offer, job: Job) -> tuple[Path, dict[str, Any]]:
        if (key := (offer.op, offer.name)) not in self._circumstances:
            self._circumstances[key] = self._describe(offer)
        trial = attrs.asdict(job, recurse=False) | {"request": repr(job.request)}
        identity = self._circumstances[key] | trial
        name = _sha(json.dumps(identity, sort_keys=True).encode())
        return self._folder.joinpath(offer.name, f"{name}.json"), identity

    def _describe(self, offer: Offer) -> dict[str, Any]:
        device, build, entry = self._device, offer.backend.build, offer.entry_point
        builder = build if isinstance(build, str) else getattr(build, "__module__", None)
        modules = [name for name in (entry and entry.module, builder) if name]
        packages = {name.partition(":")[0].partition(".")[0] for name in modules} - {"core"}
        # The references and the trials themselves decide a verdict too.
        code = [_CORE / "ops", _CORE / "testing", *(p for n in sorted(packages) for p in _roots(n))]
        installed = entry and entry.dist and entry.dist.read_text("RECORD")  # with every hash
        return {
            "device": [device.name, device.arch, device.multiprocessors, device.shared_memory],
            "toolchain": {
                "python": f"{platform.python_version()} on {platform.machine()}",
                "torch": str(torch.__version__),
                "driver": driver_version() if device.is_gpu else None,
                **{need.name: self._version(need.name) for need in needs(offer.backend, device)},
                **{name: os.environ[name] for name in _COMPILER_VARIABLES if name in os.environ},
            },
            "code": [*map(self._digest, code), _sha(str(installed).encode())],
        }

    def _version(self, distribution: str) -> str | None:
        if distribution not in self._versions:
            self._versions[distribution] = installed_version(distribution)
        return self._versions[distribution]

    def _digest(self, root: Path) -> str:
        if root not in self._digests:
            top = str(root)
            lines = (f"{file.removeprefix(top)} {_fingerprint(file)}" for file in _files(top))
            self._digests[root] = _sha("\n".join(lines).encode(errors="replace"))
        return self._digests[root]


def _roots(package: str) -> list[Path]:
    """A package's folders or a module's file, found without importing it."""
    if package in sys.stdlib_module_names:
        return []
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(p) for p in spec.submodule_search_locations or [spec.origin or ""] if p]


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
