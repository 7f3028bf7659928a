"""The load operation: threads that carry jobs through the ring."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from archfit_direct_load import BUFFER_BYTES, BUFFERS, THREADS
from archfit_direct_load.files import Files
from archfit_direct_load.jobs import Extent, deal, joined
from archfit_direct_load.ring import Ring
from core import Device
from core.cuda.arguments import home_of
from core.ops import LoadRequest, Transfer


class DirectLoad:
    def __init__(self, request: LoadRequest, weights: None, device: Device) -> None:
        self._where = home_of(device)
        # There, the page cache would be a second copy of the weights in the GPU's own memory.
        self._evicts = device.unified_memory
        self._files = Files()
        self._running: tuple[Ring, ThreadPoolExecutor] | None = None

    def start(self, transfers: Sequence[Transfer]) -> Callable[[], None]:
        if self._running is None:
            ring = Ring(BUFFERS, BUFFER_BYTES, self._where)
            self._running = ring, ThreadPoolExecutor(THREADS, "direct_load")
        ring, threads = self._running
        stream = torch.cuda.current_stream(self._where) if self._where.type == "cuda" else None
        self._files.open(transfer.file for transfer in transfers)
        carried = []
        extents: list[Extent] = []
        for job in deal(transfers, BUFFER_BYTES):
            carried.append(threads.submit(ring.carry, job, self._files, stream))
            extents += job.extents if self._evicts else ()

        def wait() -> None:
            for future in reversed(carried):  # so that this thread is seldom woken
                future.result()
            self._files.evict(joined(extents))

        return wait

    def close(self) -> None:
        if self._running is not None:
            self._running[1].shutdown(cancel_futures=True)
            self._running = None
        if self._evicts:
            self._files.evict()
        self._files.close()
