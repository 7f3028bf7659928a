"""A tunable backend on one device: the keys of its plans, and the identity that they need."""

import functools
import hashlib
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from core.cuda.compiler import INCLUDE
from core.device import Device
from core.device.detect import driver_version
from core.errors import ArchfitError, summarize
from core.ops import Request
from core.ops.matrix import MatrixRequest
from core.tuning.document import Identity
from core.tuning.tactics import Specialize, Tactic, TacticSet, bucket_of, buckets_up_to

TIMING_RECIPE = 1
"""Increase this when a change in the tuner can change a winner. That makes every draw stale."""

ASSEMBLERS = {"ptxas": "TRITON_PTXAS_PATH", "ptxas_blackwell": "TRITON_PTXAS_BLACKWELL_PATH"}
"""The environment variables that replace Triton's own assemblers."""


@attrs.frozen(kw_only=True, eq=False)
class Tunable:
    name: str
    op: str
    tactics: TacticSet
    device: Device
    options: Mapping[str, int | str | bool]
    quantizes_inputs: bool
    capturable: bool
    max_rows: int | None
    pack: Callable[[Request, Any], Specialize]
    """Calls the backend's `build` with (request, weights)."""

    version_of: Callable[[str], str | None]
    """Returns the version of the compiler with that name."""

    def key(self, request: Request, rows: int) -> Request:
        """Return the key of a plan: the plain request, with its bucket as `max_rows`."""
        request = request.plain()
        if isinstance(request, MatrixRequest) and not self.quantizes_inputs:
            request = attrs.evolve(request, quantized_inputs=False, dynamic_inputs=False)
        bucket = bucket_of(rows)
        return attrs.evolve(request, max_rows=min(bucket, self.max_rows or bucket))

    def keys(self, request: Request) -> list[Request]:
        return [self.key(request, rows) for rows in buckets_up_to(request.max_rows)]

    def candidates(self, key: Request) -> list[Tactic]:
        """Return the key's tactics, without any that would be stored the same as an earlier one."""
        try:
            found = list(self.tactics.candidates(key, self.device, key.max_rows))
        except (Exception, SystemExit) as error:
            problem = f"{self.name} failed to list tactics for {key}: {summarize(error)}"
            raise ArchfitError(problem) from error
        if not found or not all(map(_is_tactic, found)):
            raise ArchfitError(
                f"the tactics of {self.name} must be one or more NamedTuples of integers, text "
                f"and booleans, but for {key} they are {found}"
            )
        distinct: dict[object, Tactic] = {}
        for tactic in found:
            distinct.setdefault(frozenset(tactic._asdict().items()), tactic)
        return list(distinct.values())

    def identity(self) -> Identity:
        """Return all that plans depend on. A described device lacks its machine's versions."""
        device, tactics = self.device, self.tactics
        identity = {
            "backend": self.name,
            "op": self.op,
            "options": dict(self.options),
            "sources": _digest(tactics.sources),
            "tactic_set": tactics.version,
            "layout": tactics.layout,
            "timing_recipe": TIMING_RECIPE,
            **device_fields(device),
        }
        if not device.is_here:
            return identity
        driver = driver_version() if device.is_gpu else None
        compiler = {name: self.version_of(name) for name in tactics.compiler}
        for name, variable in ASSEMBLERS.items() if "triton" in compiler else ():
            if (path := os.environ.get(variable)) and (version := _assembler_version(path)):
                compiler[name] = version
        return identity | {
            "cuda_runtime": torch.version.cuda if device.is_gpu else None,
            "cuda_driver": driver and f"{driver // 1000}.{driver % 1000 // 10}",
            "compiler": compiler,
        }


def device_fields(device: Device) -> Identity:
    return {
        "gpu": device.name,
        "arch": device.arch,
        "multiprocessors": device.multiprocessors,
        "shared_memory": device.shared_memory,
        "unified_memory": device.unified_memory,
    }


@functools.cache
def _assembler_version(path: str) -> str | None:
    """Return a ptxas's version, or None if it reports none, in which case Triton uses its own."""
    try:
        text = subprocess.check_output([path, "--version"], stderr=subprocess.STDOUT)
    except (OSError, subprocess.CalledProcessError):
        return None
    found = re.search(rb"release (\d+\.\d+)(?:, V([\d.]+))?", text)
    return (found[2] or found[1]).decode() if found else None


def _is_tactic(value: Any) -> bool:
    return hasattr(value, "_asdict") and all(isinstance(field, int | str) for field in value)


def _digest(sources: Iterable[Path]) -> str:
    """Hash the files and the headers that they include, ignoring paths and line endings."""
    digests: dict[Path, str] = {}
    unread = list(sources)
    while unread:
        if (path := unread.pop().resolve()) in digests:
            continue
        try:
            text = path.read_bytes().replace(b"\r\n", b"\n")
        except OSError as error:
            raise ArchfitError(f"cannot read the kernel source {path}: {error.strerror}") from error
        digests[path] = hashlib.sha256(text).hexdigest()
        for name in re.findall(rb'#\s*include\s*["<]([^">\n]+)', text):
            places = (folder / name.decode(errors="replace") for folder in (path.parent, INCLUDE))
            unread += filter(Path.is_file, places)
    return hashlib.sha256(json.dumps(sorted(digests.values())).encode()).hexdigest()[:16]
