"""Capturing CUDA graphs of one computation at several sizes."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from core.cuda.capture import CAPTURE_LOCK, capture, new_stream

T = TypeVar("T")
Size = TypeVar("Size", int, tuple[int, int])

Capture = Callable[[], contextlib.AbstractContextManager[torch.cuda.CUDAGraph]]


class _CaptureStream(NamedTuple):
    """A stream to capture on, and the live graphs that were captured there.

    torch keeps a cuBLAS workspace for each stream, which graphs point to, and newer releases free
    it with any one of them. So a stream is reused only once all of its graphs have gone.
    """

    stream: torch.cuda.Stream
    graphs: WeakSet[torch.cuda.CUDAGraph]


_CAPTURE_STREAMS: dict[torch.device, list[_CaptureStream]] = defaultdict(list)


def capture_sizes(
    sizes: Sequence[Size],
    warm_up: Callable[[Size], object],
    record: Callable[[Size, Capture], T],
    device: torch.device,
) -> dict[Size, T]:
    """Run every size eagerly, which compiles and tunes its kernels, and then capture it.

    All graphs share one pool, so each may overwrite what another has left there.
    """
    largest_first = sorted(sizes, reverse=True)  # The smaller ones then reuse its memory.
    pool = torch.cuda.graph_pool_handle()

    side: _CaptureStream

    @contextlib.contextmanager
    def into_pool() -> Iterator[torch.cuda.CUDAGraph]:
        with capture(pool) as graph:
            side.graphs.add(graph)
            yield graph

    with CAPTURE_LOCK, torch.cuda.stream((side := _unused_stream(device)).stream):
        torch.cuda.synchronize(device)
        for size in largest_first:
            warm_up(size)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # The graphs' pool and other streams cannot use it.
        return {size: record(size, into_pool) for size in largest_first}


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """Alias a tensor without owning it, so that later layers and sizes can reuse its memory.

    This is safe because the graphs keep their memory pool alive, and no graph runs between the one
    that writes the tensor and its reader.
    """
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def _unused_stream(device: torch.device) -> _CaptureStream:
    streams = _CAPTURE_STREAMS[device]
    if all(side.graphs for side in streams):
        streams.append(_CaptureStream(new_stream(device), WeakSet()))
    return next(side for side in streams if not side.graphs)
