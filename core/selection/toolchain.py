"""Whether this Python environment meets a backend's requirements."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from core.device import Device


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def shortfalls(requirement: Requirement, device: Device) -> Iterator[str]:
    if requirement.marker and not requirement.marker.evaluate():
        return
    version = installed_version(requirement.name)
    if version is None:
        yield f"needs {requirement}, which is not installed"
    elif not requirement.specifier.contains(version, prereleases=True):
        yield f"needs {requirement}, not {version}"
    elif requirement.name == "triton" and device.index is not None:
        # Triton builds a C extension before its first launch.
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            yield "needs a C compiler for Triton: install gcc, or set CC"
        if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
            yield "needs Python.h for Triton: install Python's development headers"
