"""The load operation, which splits transfers into jobs and hands them to the reader threads."""

from collections.abc import Callable, Sequence

from archfit_direct_load import BUFFER_BYTES, BUFFERS
from archfit_direct_load.files import Files
from archfit_direct_load.jobs import make_jobs, merge_extents
from archfit_direct_load.ring import Ring
from core import Device
from core.cuda.arguments import home_of
from core.ops import LoadRequest, Transfer


class DirectLoad:
    def __init__(self, request: LoadRequest, weights: None, device: Device) -> None:
        self._where = home_of(device)
        # On unified memory, the page cache would be a second copy of the weights in the GPU's
        # memory.
        self._evicts = device.unified_memory
        self._files = Files()
        self._ring: Ring | None = None

    def start(self, transfers: Sequence[Transfer]) -> Callable[[], None]:
        if self._ring is None:
            self._ring = Ring(self._files, BUFFERS, BUFFER_BYTES, self._where)
        self._files.open(transfer.file for transfer in transfers)
        if not self._evicts:
            return self._ring.submit(make_jobs(transfers, BUFFER_BYTES))
        jobs = list(make_jobs(transfers, BUFFER_BYTES))
        wait, extents = (
            self._ring.submit(jobs),
            merge_extents(e for job in jobs for e in job.extents),
        )

        def wait_and_evict() -> None:
            wait()
            self._files.evict(extents)

        return wait_and_evict

    def close(self) -> None:
        if self._ring is not None:
            self._ring.close()
            self._ring = None
        if self._evicts:
            self._files.flush()
            self._files.evict()
        self._files.close()
