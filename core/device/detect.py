"""Finding out what this machine has."""

import re
from typing import Any

import psutil
import torch

from core.device.device import Device
from core.errors import ArchfitError
from core.units import MiB

try:
    from cuda.bindings import driver as cuda
except ImportError:  # as on a Mac
    cuda = None

_BARE_CONTEXT_BYTES = 256 * MiB
"""Credited back to the free memory: a plan counts the context, which exists by the time we ask."""


class _NoDriverError(ArchfitError):
    """This machine shows no sign of an NVIDIA GPU."""


def resolve_device(device: Device | torch.device | str | None) -> tuple[Device, list[str]]:
    """The device that was asked for, and notes. None is the current GPU if it works, or the CPU."""
    if isinstance(device, Device):
        return device, []
    if device is None:
        try:
            return _detect_gpu(None), []
        except _NoDriverError:
            return _detect_cpu(), []
        except ArchfitError as error:
            return _detect_cpu(), [f"running on the CPU: {error}"]
    if str(device) == "cpu":
        return _detect_cpu(), []
    if match := re.fullmatch(r"cuda(?::(\d+))?", str(device)):
        return _detect_gpu(int(match[1]) if match[1] else None), []
    raise ArchfitError(f'device must be "cpu", "cuda", "cuda:N" or a core.Device, not {device!r}')


def _detect_cpu() -> Device:
    memory = psutil.virtual_memory()
    return Device(
        name="CPU", capability=None, total_bytes=memory.total, available_bytes=memory.available
    )


def _detect_gpu(index: int | None) -> Device:
    _start_driver()
    count = _call(cuda.cuDeviceGetCount)
    if not torch.cuda.is_available():
        raise ArchfitError(f"there is a GPU, but torch {torch.__version__} cannot use it")
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if index >= count:
        raise ArchfitError(f"there is no cuda:{index}: this machine has {count} GPU(s)")
    handle = _call(cuda.cuDeviceGet, index)

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(cuda.cuDeviceGetAttribute, which, handle))

    # The primary context is the one that torch uses, so it stays retained.
    _call(cuda.cuCtxPushCurrent, _call(cuda.cuDevicePrimaryCtxRetain, handle))
    try:
        free, total = _call(cuda.cuMemGetInfo)
    finally:
        _call(cuda.cuCtxPopCurrent)
    reusable = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    return Device(
        name=_call(cuda.cuDeviceGetName, 256, handle).split(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        total_bytes=total,
        available_bytes=min(total, free + reusable + _BARE_CONTEXT_BYTES),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        unified_memory=bool(attribute("INTEGRATED")),
        index=index,
    )


def _start_driver() -> None:
    if cuda is None:
        kind = ArchfitError if torch.cuda.is_available() else _NoDriverError
        raise kind(
            "finding a GPU takes cuda-python, which cannot be imported: install cuda-bindings"
        )
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:  # there is no libcuda to load
        raise _NoDriverError("no NVIDIA driver was found") from error
    if status.name == "CUDA_ERROR_NO_DEVICE":
        raise _NoDriverError("the NVIDIA driver sees no GPU")
    if status:
        raise ArchfitError(f"the NVIDIA driver does not start: {status.name}")


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise ArchfitError(f"the NVIDIA driver refused {function.__name__}: {status.name}")
    return results[0] if len(results) == 1 else results
