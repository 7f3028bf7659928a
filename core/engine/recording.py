"""Capturing one piece of work at several sizes."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import torch

from core.cuda.capture import CAPTURE_LOCK, capture, new_stream

T = TypeVar("T")

Capture = Callable[[], contextlib.AbstractContextManager[torch.cuda.CUDAGraph]]


class _Lane(NamedTuple):
    """A stream to capture on, and the living graphs that were captured there.

    torch keeps a cuBLAS workspace for each stream, which graphs point to, and newer releases free
    it with any one of them. So a lane is used again, but only once all of its graphs have gone.
    """

    stream: torch.cuda.Stream
    graphs: WeakSet[torch.cuda.CUDAGraph]


_LANES: dict[torch.device, list[_Lane]] = defaultdict(list)


def record_sizes(
    sizes: Sequence[int],
    rehearse: Callable[[int], object],
    record: Callable[[int, Capture], T],
    device: torch.device,
) -> dict[int, T]:
    """Every size is rehearsed eagerly, which compiles and tunes, and then recorded.

    All graphs share one pool, so each may overwrite what another has left there.
    """
    largest_first = sorted(sizes, reverse=True)  # so that the others fit into its memory
    pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def into_pool() -> Iterator[torch.cuda.CUDAGraph]:
        with capture(pool) as graph:
            lane.graphs.add(graph)
            yield graph

    with CAPTURE_LOCK, torch.cuda.stream((lane := _free_lane(device)).stream):
        torch.cuda.synchronize(device)
        for size in largest_first:
            rehearse(size)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # neither the pool nor another stream could use it
        return {size: record(size, into_pool) for size in largest_first}


def _free_lane(device: torch.device) -> _Lane:
    lanes = _LANES[device]
    if all(lane.graphs for lane in lanes):
        lanes.append(_Lane(new_stream(device), WeakSet()))
    return next(lane for lane in lanes if not lane.graphs)
