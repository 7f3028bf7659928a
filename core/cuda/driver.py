"""Loading and launching through the driver API, in the primary context that torch uses too."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda
from torch import Tensor

_ATTRIBUTE = cuda.CUlaunchAttributeID
_FUNCTION = cuda.CUfunction_attribute
_C_TYPES = {int: ctypes.c_int, bool: ctypes.c_int, float: ctypes.c_float}


class Function(NamedTuple):
    name: str
    handle: Any
    context: Any


@functools.cache
def load(cubin: bytes, name: str, index: int) -> Function:
    """For good, since graphs may point to it."""
    device = _call(cuda.cuDeviceGet, index)
    context = _call(cuda.cuDevicePrimaryCtxRetain, device)
    with _within(context):
        handle = _call(cuda.cuModuleGetFunction, _call(cuda.cuModuleLoadData, cubin), name.encode())
        most = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        static = _call(
            cuda.cuFuncGetAttribute, _FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
        )
        dynamic = _call(cuda.cuDeviceGetAttribute, most, device) - static
        limit = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cuda.cuFuncSetAttribute, handle, limit, dynamic)
    return Function(name, handle, context)


def launch(
    function: Function,
    stream: int,
    grid: Sequence[int],
    threads: int,
    shared: int,
    cluster: int,
    dependent: bool,
    arguments: Sequence[Any],
) -> None:
    if 0 in grid:
        return
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, cuda.CUstream(stream)
    if attributes := _attributes(cluster, dependent):
        config.attrs, config.numAttrs = attributes, len(attributes)
    values = tuple(
        a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments
    )
    types = tuple(_C_TYPES.get(type(a), ctypes.c_void_p) for a in arguments)
    with _within(function.context):
        (status,) = cuda.cuLaunchKernelEx(config, function.handle, (values, types), 0)
    if status:
        raise RuntimeError(f"launching {function.name} failed with {status.name}")


@functools.cache
def _attributes(cluster: int, dependent: bool) -> list[Any]:
    attributes = []
    if cluster > 1:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if dependent:
        attributes.append(attribute := cuda.CUlaunchAttribute())
        attribute.id = _ATTRIBUTE.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    return attributes


@contextlib.contextmanager
def _within(context: Any) -> Iterator[None]:
    """A thread may have another device's context current, or none yet."""
    _call(cuda.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
