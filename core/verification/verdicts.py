"""Verdicts on disk: a file for each, named after everything that it depends on."""

import contextlib
import json
import logging
import os
import platform
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import torch

from core.backend import OptionValue
from core.device import Device
from core.device.detect import driver_version
from core.discovery.offer import Offer
from core.discovery.toolchain import is_nvrtc, needs
from core.ops import Request
from core.storage import cache_folder, write_whole
from core.verification.fingerprints import Fingerprints, roots, sha

FORMAT_VERSION = 1

_log = logging.getLogger("archfit")
_CORE = Path(__file__).parents[1]
_COMPILER_VARIABLES = ("TRITON_INTERPRET", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")
_NEWER_DEFAULTS = re.compile(r"(dynamic_inputs=False|input_slices=None), ")
"""Request fields that are newer than this format. At their defaults they are not in a name."""


@attrs.frozen(kw_only=True, cache_hash=True)
class Job:
    """One trial of one backend."""

    backend: str
    request: Request
    """The request as the backend sees it, which is the plain one unless the backend is fused."""

    max_batch: int
    captured: bool
    """True to try the backend in CUDA graphs, False to try eager calls."""

    options: tuple[tuple[str, OptionValue], ...] = ()
    default_tactics: bool = False
    """True to use the default tactics, False to use those of the existing plans."""


@attrs.frozen
class Verdict:
    failure: str | None
    lasting: bool = True
    """False for a failure that says nothing about the next attempt."""


class VerdictCache:
    """One device's verdicts on disk.

    Files are replaced atomically, so processes need no lock. An unreadable file is a miss.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        card = re.sub(r"\W+", "-", f"{device.name} {device.arch}")
        self._folder = cache_folder() / "verdicts" / f"v{FORMAT_VERSION}" / card
        self._environments: dict[tuple[str, str], str] = {}
        self._prints = Fingerprints()
        self._has_warned = False

    def get(self, offer: Offer, job: Job) -> Verdict | None:
        if not (self._folder / offer.name).is_dir():
            return None  # This miss saves hashing the backend's code.
        path = self._path(offer, job)
        with contextlib.suppress(OSError, ValueError, RecursionError):
            match json.loads(path.read_bytes()):
                case {"failure": str() | None as failure, "imported": dict(stamps)}:
                    if stamps == self._prints.stamps(stamps):
                        return Verdict(failure)
        return None

    def put(self, offer: Offer, job: Job, verdict: Verdict, imported: Iterable[str]) -> None:
        """Store a verdict. `imported` has the main file of each package that the trial imported."""
        trial = attrs.asdict(job, recurse=False)
        trial |= {"request": repr(job.request), "options": dict(job.options)}
        record = {
            "format_version": FORMAT_VERSION,
            "failure": verdict.failure,
            "identity": json.loads(self._environment_of(offer)) | trial,
            "imported": self._prints.stamps(imported),
        }
        try:
            write_whole(self._path(offer, job), json.dumps(record, indent=2).encode())
        except OSError as error:
            if not self._has_warned:
                _log.warning("verdicts cannot be kept (%s); ARCHFIT_CACHE_DIR moves them", error)
            self._has_warned = True

    def clear(self) -> None:
        """Delete this device's verdicts. Those of other devices stay."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, offer: Offer, job: Job) -> Path:
        name = sha(f"{self._environment_of(offer)} {_NEWER_DEFAULTS.sub('', repr(job))}".encode())
        return self._folder / offer.name / f"{name}.json"

    def _environment_of(self, offer: Offer) -> str:
        """The device, toolchain and code that the backend's verdicts depend on, as JSON."""
        if (key := (offer.op, offer.name)) not in self._environments:
            self._environments[key] = json.dumps(self._describe(offer))
        return self._environments[key]

    def _describe(self, offer: Offer) -> dict[str, Any]:
        device, entry, prints = self._device, offer.entry_point, self._prints
        required = needs(offer.backend, device)
        # A verdict also depends on the references, the trials and core's shared CUDA code.
        ours = ["ops", "formats", "testing", *(["cuda"] if any(map(is_nvrtc, required)) else [])]
        code = [*(f"{_CORE}/{name}" for name in ours), *(roots(entry.module) if entry else ())]
        return {
            "device": [device.name, device.arch, device.multiprocessors, device.shared_memory],
            "toolchain": {
                "python": f"{platform.python_version()} on {platform.machine()}",
                "torch": str(torch.__version__),
                "driver": driver_version() if device.is_gpu else None,
                **{need.name: prints.version(need.name) for need in required},
                **{name: os.environ[name] for name in _COMPILER_VARIABLES if name in os.environ},
            },
            "code": [prints.digest(root) for root in code],
        }
