"""What a backend needs installed, and whether this Python environment has it."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata

import torch
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from core.backend import Backend
from core.cuda import compiler
from core.device import Device
from core.device.builds import TRITON_3_8, builds_for, has_tcgen05, special_build

_TRITON_ASSEMBLES = {"sm_103": "triton>=3.6", "sm_110": "triton>=3.7", "sm_121": "triton>=3.6"}
"""The first releases whose bundled assembler knows these architectures."""

_PYTHON_H = "{}/include/python{}.{}{}/Python.h".format(
    sys.base_prefix, *sys.version_info[:2], getattr(sys, "abiflags", "")
)
"""Where Triton looks for Python.h, following `sysconfig`'s posix_prefix scheme."""

_NVRTC = "nvrtc"
"""Backends require NVRTC by this name, as its wheel's name changes with CUDA's major version."""

_NVRTC_WHEELS = {"13": "nvidia-cuda-nvrtc", "12": "nvidia-cuda-nvrtc-cu12"}

_NVRTC_COMPILES = {
    "sm_70": "<13",
    "sm_100": ">=12.8",
    "sm_103": ">=12.9",
    "sm_110": ">=13.0",
    "sm_120": ">=12.8",
    "sm_121": ">=12.9",
}


def needs(backend: Backend, device: Device) -> list[Requirement]:
    found = list(backend.requires)
    for target, requirements in backend.requires_on:
        found += requirements if target.reaches(device) else ()
    found = [need for need in found if not need.marker or need.marker.evaluate()]
    gpu = device.stand_in or device  # the one that the kernels are assembled for
    if any(map(is_triton, found)) and (least := _least_triton(backend, gpu)):
        found.append(Requirement(least))
    if any(map(is_nvrtc, found)) and gpu.arch in _NVRTC_COMPILES:
        found.append(Requirement(_NVRTC + _NVRTC_COMPILES[gpu.arch]))
    return list(dict.fromkeys(found))


def _least_triton(backend: Backend, device: Device) -> str | None:
    """The oldest Triton that works on this device, as a requirement, or None if any does.

    A release that is known to compile a race is refused here, since a trial could pass by luck.
    """
    if backend.uses_tl_dot and device.capability and has_tcgen05(device.capability):
        return "triton>=3.8"
    own_assembler = device.is_here and os.environ.get("TRITON_PTXAS_BLACKWELL_PATH")
    return None if own_assembler else _TRITON_ASSEMBLES.get(device.arch)


def is_triton(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "triton"


def is_nvrtc(requirement: Requirement) -> bool:
    return requirement.name == _NVRTC


def installed_version(distribution: str) -> str | None:
    if distribution == _NVRTC:
        return compiler.version()
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def shortfalls(requirement: Requirement, device: Device) -> Iterator[str]:
    version = installed_version(requirement.name)
    if version is None and is_nvrtc(requirement):
        yield f"needs NVRTC, which cannot be loaded{_nvrtc_remedy(requirement, None, device)}"
    elif version is None:
        yield f"needs {requirement}, which is not installed"
    elif not requirement.specifier.contains(version, prereleases=True):
        remedy = _nvrtc_remedy(requirement, version, device) if is_nvrtc(requirement) else ""
        yield f"needs {requirement}, not {version}{remedy}{_triton_remedy(requirement, device)}"
    elif is_triton(requirement) and device.index is not None:
        # Triton builds a C extension before its first launch.
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            yield "needs a C compiler for Triton: install gcc, or set CC"
        if not os.path.exists(_PYTHON_H):
            yield "needs Python.h for Triton: install Python's development headers"


def _triton_remedy(requirement: Requirement, device: Device) -> str:
    """Say how to get Triton 3.8. torch pins its Triton, so that takes a newer torch."""
    if requirement != Requirement("triton>=3.8"):
        return ""
    races = device.capability is not None and has_tcgen05(device.capability)
    return f' ({"whose tl.dot races; " * races}run: pip install "{TRITON_3_8.requirement}")'


def _nvrtc_remedy(requirement: Requirement, loaded: str | None, device: Device) -> str:
    """The pip command, which keeps to torch's major version of CUDA where that will do."""
    fitting = requirement.specifier & _NVRTC_COMPILES.get(device.arch, "")
    majors = [major for major in _NVRTC_WHEELS if fitting.contains(f"{major}.9")]
    if not majors:
        return ""
    torchs = (torch.version.cuda or "").partition(".")[0]
    major, present = torchs if torchs in majors else majors[0], (loaded or "").partition(".")[0]
    wheel = _NVRTC_WHEELS[major] + (str(fitting) if present == major else "")
    command = f'pip install "{wheel}"'
    if present in _NVRTC_WHEELS and present > major:  # The newer one could be found first.
        command = f"pip uninstall -y {_NVRTC_WHEELS[present]} && {command}"
    return f" (run: {command})"


def required_toolchain(backends: Iterable[Backend], device: Device) -> list[str]:
    """All that a machine with this device must have to run the backends."""
    merged: dict[str, Requirement] = {}
    for need in (need for backend in backends for need in needs(backend, device)):
        name = canonicalize_name(need.name)
        merged.setdefault(name, Requirement(name)).specifier &= need.specifier
    items = sorted(f"{name}{_tightest(need.specifier)}" for name, need in merged.items())
    if "triton" in merged:
        items.append("a C compiler and Python's headers")
    if (capability := (device.stand_in or device).capability) is not None:
        builds = builds_for(capability)
        if builds and "triton>=3.8" in items:
            builds = [TRITON_3_8]
        items.insert(0, str(builds[0]) if builds else special_build(capability))
    return items


def _tightest(versions: SpecifierSet) -> SpecifierSet:
    """Drop the lower bounds that a higher one makes redundant."""
    floor = max((Version(s.version) for s in versions if s.operator == ">="), default=None)
    kept = (s for s in versions if s.operator != ">=" or Version(s.version) == floor)
    return SpecifierSet(",".join(map(str, kept)))
