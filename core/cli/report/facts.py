"""What a report says about the machine and its software."""

import contextlib
import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from core import cuda
from core.device import Device
from core.device.detect import driver_version
from core.device.files import dump_device
from core.device.host import cores
from core.discovery import builtin
from core.discovery.plugins import Plugin
from core.discovery.toolchain import installed_version
from core.verification.fingerprints import Fingerprints, roots, sha

_DRIVER = Path("/proc/driver/nvidia/version")


def facts(device: Device, plugins: Sequence[Plugin]) -> dict[str, Any]:
    stand_in = device.stand_in
    return {
        "card": str(device),
        "arch": device.arch,
        "rehearsal": stand_in and {"stand_in": json.loads(dump_device(stand_in))},
        "device": json.loads(dump_device(device)) if device.is_gpu else None,
        "host": {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": cores(),
            "total_bytes": psutil.virtual_memory().total,
        },
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: installed_version(name) for name in ("archfit", "triton", "nvrtc")},
            **(_cuda_versions() if device.is_gpu else {}),
        },
        "plugins": [
            {
                "name": plugin.name,
                "distribution": plugin.origin.partition(" in ")[0],
                "code": code_of(plugin),
                "error": plugin.error,
            }
            for plugin in plugins
            if plugin.name != builtin.NAME
        ],
    }


def code_of(plugin: Plugin) -> str | None:
    """A hash of a plugin's files, and of the kernels that plugins share.

    An install from git keeps its version as it changes.
    """
    if not plugin.offers or (entry := plugin.offers[0].entry_point) is None:
        return None
    folders = [*roots(entry.module), *cuda.__path__]
    return sha(" ".join(map(Fingerprints().digest, folders)).encode())


def _cuda_versions() -> dict[str, str | None]:
    version, release = driver_version(), None
    with contextlib.suppress(OSError):  # Only Linux has it, and not under WSL.
        release = re.search(r"\b\d{3,}\.\d+(\.\d+)?", _DRIVER.read_text())
    return {
        "driver": release[0] if release else None,
        "cuda_driver": f"{version // 1000}.{version % 1000 // 10}",
        "cuda_runtime": torch.version.cuda,
    }
