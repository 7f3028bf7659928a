"""Pinned buffers that are filled from files and copied to the device, each in its turn."""

import threading
from queue import SimpleQueue

import torch
from torch import Tensor

from archfit_direct_load.files import Files
from archfit_direct_load.jobs import Job
from core.cuda.pinned import Pinned


class Ring:
    """On the CPU, where it is tested, there is no stream and copies end before they return."""

    def __init__(self, buffers: int, capacity: int, where: torch.device) -> None:
        self._memory = Pinned(buffers * capacity, where, "the loader's buffers")
        self._free: SimpleQueue[tuple[Tensor, torch.cuda.Event | None]] = SimpleQueue()
        for buffer in self._memory.bytes.split(capacity):
            self._free.put((buffer, torch.cuda.Event() if where.type == "cuda" else None))
        self._scratch = torch.empty(capacity, dtype=torch.uint8, device=where)
        self._scratch_lock = threading.Lock()

    @torch.inference_mode()  # which is per thread, and the tensors may have been made in it
    def carry(self, job: Job, files: Files, stream: torch.cuda.Stream | None) -> None:
        """Returns once the copy is queued."""
        buffer, copied = self._free.get()
        try:
            if copied:
                copied.synchronize()
            filled = buffer[: sum(extent.nbytes for extent in job.extents)]
            files.read(job.extents, filled.numpy().data)
            if copied and stream:
                torch.cuda.set_stream(stream)
            self._copy(job, filled)
            if copied:
                copied.record(stream)
        finally:
            self._free.put((buffer, copied))

    def _copy(self, job: Job, filled: Tensor) -> None:
        if job.dtype == job.into.dtype and not job.pitch:
            job.into.copy_(filled.view(job.dtype), non_blocking=True)
            return
        with self._scratch_lock:  # the stream's order does the rest
            stored = self._scratch[: len(filled)].copy_(filled, non_blocking=True).view(job.dtype)
            job.into.copy_(
                stored.as_strided(job.into.shape, (job.pitch, 1)) if job.pitch else stored
            )
