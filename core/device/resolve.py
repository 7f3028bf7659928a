"""From what a user calls a device to a `Device`."""

import os
import re
from pathlib import Path

import torch

from core.device.detect import NoGpuError, detect_cpu, detect_gpu
from core.device.device import Device
from core.device.files import load_device
from core.device.names import find_profile, profile_hint
from core.device.rehearsal import rehearsal_of
from core.errors import ArchfitError

DeviceLike = Device | torch.device | str | os.PathLike[str] | None

_REHEARSE = "rehearse:"


def resolve_device(device: DeviceLike) -> tuple[Device, list[str]]:
    """The device, and notes about it. Only this machine's GPUs start CUDA."""
    if isinstance(device, Device):
        return device, []
    if device is None:
        try:
            return detect_gpu(None)
        except NoGpuError as error:
            return detect_cpu(), [f"running on the CPU: {error}"] if error.is_surprising else []
        except ArchfitError as error:
            raise ArchfitError(f'{error}\nTo do without the GPU, pick the device "cpu".') from error
    name = os.fspath(device) if isinstance(device, os.PathLike) else str(device)
    if name == "cpu":
        return detect_cpu(), []
    if match := re.fullmatch(r"cuda(?::(\d+))?", name):
        return detect_gpu(int(match[1]) if match[1] else None)
    if name.startswith(_REHEARSE):
        return _rehearse(name.removeprefix(_REHEARSE))
    if found := _described(name):
        return found
    raise ArchfitError(
        'device must be "cpu", "cuda", "cuda:N", a device file, a core.Device or a profile, '
        f"not {device!r}. {profile_hint(name)}"
    )


def _rehearse(name: str) -> tuple[Device, list[str]]:
    if not (found := _described(name)):
        raise ArchfitError(
            f"a rehearsal takes a profile or a device file, not {name!r}. {profile_hint(name)}"
        )
    card, notes = found
    try:
        gpu, about_gpu = detect_gpu(None)
    except NoGpuError as error:
        raise ArchfitError(f"a rehearsal needs a GPU, but {error}") from error
    device, about_rehearsal = rehearsal_of(card, gpu)
    return device, [*notes, *about_gpu, *about_rehearsal]


def _described(name: str) -> tuple[Device, list[str]] | None:
    """The card of the device file or the profile with that name, if there is one."""
    profile, path = find_profile(name), os.path.expanduser(name)
    if name.endswith(".json") or os.path.isfile(path):
        # People name a device file after its card, but also a log or a saved plan.
        try:
            return load_device(Path(path)), []
        except ArchfitError as error:
            if profile is None:
                raise
            return profile, [f"{name!r} means the profile, as that file is no device's: {error}"]
    return (profile, []) if profile else None
