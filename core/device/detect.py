"""Finding out what this machine has."""

from typing import Any

import attrs
import psutil
import torch

from core.device.device import Device
from core.device.runtime import obstacle
from core.errors import ArchfitError
from core.units import MiB

try:
    from cuda.bindings import driver as cuda
except ImportError:  # as on a Mac
    cuda = None

_BARE_CONTEXT_BYTES = 256 * MiB
"""This is added to the free memory, since a plan counts the context, which exists by then."""


class NoGpuError(ArchfitError):
    """There is no GPU to be had, so the CPU is the natural choice."""

    def __init__(self, message: str, is_surprising: bool = True) -> None:
        super().__init__(message)
        self.is_surprising = is_surprising
        """Whether the machine shows signs of having a GPU, so that the user should be told."""


class _DriverError(ArchfitError):
    pass


def detect_cpu() -> Device:
    memory = psutil.virtual_memory()
    return Device(
        name="CPU", capability=None, total_bytes=memory.total, available_bytes=memory.available
    )


def detect_gpu(index: int | None) -> tuple[Device, list[str]]:
    """The GPU with that ordinal, or else torch's current one, and notes about it."""
    _start_driver()
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if index >= (count := _call(cuda.cuDeviceGetCount)):
        raise ArchfitError(f"there is no cuda:{index}: this machine has {count} GPU(s)")
    handle = _call(cuda.cuDeviceGet, index)

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(cuda.cuDeviceGetAttribute, which, handle))

    host = psutil.virtual_memory()
    device = Device(
        name=_call(cuda.cuDeviceGetName, 256, handle).split(b"\0")[0].decode(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        total_bytes=host.total,
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        # Pageable memory access is no guide: discrete cards can have it, and Orin lacks it.
        unified_memory=bool(attribute("INTEGRATED")),
        index=index,
    )
    if problem := obstacle(device, driver_version() // 1000):
        # A torch without CUDA was probably chosen for being small.
        raise ArchfitError(problem) if torch.version.cuda else NoGpuError(problem)

    notes: list[str] = []
    if device.unified_memory:  # CUDA's own figure counts the page cache as used
        total, free = host.total, host.available - device.host_reserve_bytes
    else:
        total, free = _discrete_memory(handle, host.total, attribute("COMPUTE_MODE") != 0, notes)
    reusable = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    available = max(0, min(total, free + reusable))
    return attrs.evolve(device, total_bytes=total, available_bytes=available), notes


def driver_version() -> int:
    """The newest CUDA that the driver runs: 12080 for 12.8."""
    return int(_call(cuda.cuDriverGetVersion))


def _discrete_memory(
    handle: Any, fallback_total: int, is_exclusive: bool, notes: list[str]
) -> tuple[int, int]:
    """Return the total and free bytes. `fallback_total` is used if the driver tells neither."""
    try:
        # The primary context is the one that torch uses, so it stays retained.
        _call(cuda.cuCtxPushCurrent, _call(cuda.cuDevicePrimaryCtxRetain, handle))
        try:
            free, total = _call(cuda.cuMemGetInfo)
        finally:
            _call(cuda.cuCtxPopCurrent)
            # In exclusive mode, verification's child needs the context released. That works unless
            # torch holds it too.
            if is_exclusive:
                _call(cuda.cuDevicePrimaryCtxRelease, handle)
    except _DriverError as error:
        try:
            total, assumed = _call(cuda.cuDeviceTotalMem, handle), "all of it is"
        except _DriverError:
            total, assumed = fallback_total, "as much as the host has is"
        if "OUT_OF_MEMORY" in str(error):
            notes.append("the GPU is too full for a CUDA context")
            return total, 0
        notes.append(
            f"the GPU's free memory is unknown ({error}), so the plan assumes that {assumed} "
            "free; memory_limit sets a figure"
        )
        return total, total
    return total, free + _BARE_CONTEXT_BYTES


def _start_driver() -> None:
    if cuda is None:
        raise NoGpuError(
            "finding a GPU takes cuda-python, which cannot be imported: install cuda-bindings",
            is_surprising=torch.cuda.is_available(),
        )
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError as error:  # there is no libcuda to load
        raise NoGpuError("no NVIDIA driver was found", is_surprising=False) from error
    if status.name == "CUDA_ERROR_NO_DEVICE":
        raise NoGpuError("the NVIDIA driver sees no GPU", is_surprising=False)
    if status:
        raise NoGpuError(f"the NVIDIA driver does not start: {status.name}")


def _call(function: Any, *arguments: Any) -> Any:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the driver lacks the function
        raise _DriverError(f"the NVIDIA driver failed in {function.__name__}: {error}") from error
    if status:
        raise _DriverError(f"the NVIDIA driver refused {function.__name__}: {status.name}")
    return results[0] if len(results) == 1 else results
