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


@attrs.frozen(kw_only=True, cache_hash=True)
class Job:
    """One trial of one backend."""

    backend: str
    request: Request
    """As the backend gets to see it."""

    max_batch: int
    captured: bool
    """Whether it tries CUDA graphs, or else eager calls."""

    options: tuple[tuple[str, OptionValue], ...] = ()
    default_tactics: bool = False
    """Or else those of the plans that there are."""


@attrs.frozen
class Verdict:
    failure: str | None
    lasting: bool = True
    """False for a failure that says nothing about the next attempt."""


class VerdictCache:
    """Files are replaced whole, so processes need no lock. One that cannot be read is a miss."""

    def __init__(self, device: Device) -> None:
        self._device = device
        card = re.sub(r"\W+", "-", f"{device.name} {device.arch}")
        self._folder = cache_folder() / "verdicts" / f"v{FORMAT_VERSION}" / card
        self._circumstances: dict[tuple[str, str], str] = {}
        self._prints = Fingerprints()
        self._has_warned = False

    def get(self, offer: Offer, job: Job) -> Verdict | None:
        if not (self._folder / offer.name).is_dir():
            return None  # without hashing the backend's code
        path = self._path(offer, job)
        with contextlib.suppress(OSError, ValueError, RecursionError):
            match json.loads(path.read_bytes()):
                case {"failure": str() | None as failure, "imported": dict(stamps)}:
                    if stamps == self._prints.stamps(stamps):
                        return Verdict(failure)
        return None

    def put(self, offer: Offer, job: Job, verdict: Verdict, imported: Iterable[str]) -> None:
        """`imported` has the main file of each package that the trial came to use."""
        trial = attrs.asdict(job, recurse=False)
        trial |= {"request": repr(job.request), "options": dict(job.options)}
        record = {
            "format_version": FORMAT_VERSION,
            "failure": verdict.failure,
            "identity": json.loads(self._circumstances_of(offer)) | trial,
            "imported": self._prints.stamps(imported),
        }
        try:
            write_whole(self._path(offer, job), json.dumps(record, indent=2).encode())
        except OSError as error:
            if not self._has_warned:
                _log.warning("verdicts cannot be kept (%s); ARCHFIT_CACHE_DIR moves them", error)
            self._has_warned = True

    def clear(self) -> None:
        """Other devices keep theirs."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, offer: Offer, job: Job) -> Path:
        name = sha(f"{self._circumstances_of(offer)} {job!r}".encode())
        return self._folder / offer.name / f"{name}.json"

    def _circumstances_of(self, offer: Offer) -> str:
        """As JSON."""
        if (key := (offer.op, offer.name)) not in self._circumstances:
            self._circumstances[key] = json.dumps(self._describe(offer))
        return self._circumstances[key]

    def _describe(self, offer: Offer) -> dict[str, Any]:
        device, entry, prints = self._device, offer.entry_point, self._prints
        required = needs(offer.backend, device)
        # The references and the trials decide a verdict too, and so do the kernels that core lends.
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
