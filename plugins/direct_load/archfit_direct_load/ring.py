"""Pinned buffers that are filled from files and copied to the device, each in its turn."""

import threading
from queue import SimpleQueue

import torch
from torch import Tensor

from archfit_direct_load.files import Files
from archfit_direct_load.jobs import Job
from core.cuda.pinned import Pinned


class Ring:
    def __init__(self, buffers: int, capacity: int, where: torch.device) -> None:
        self._memory = Pinned(buffers * capacity, where, "the loader's buffers")
        self._free: SimpleQueue[tuple[Tensor, memoryview]] = SimpleQueue()
        for buffer in self._memory.bytes.split(capacity):
            self._free.put((buffer, buffer.numpy().data))
        self._scratch = torch.empty(capacity, dtype=torch.uint8, device=where)
        self._scratch_lock = threading.Lock()

    def carry(self, job: Job, files: Files, stream: torch.cuda.Stream | None) -> None:
        buffer, memory = self._free.get()
        try:
            files.read(job.extents, memory)
            nbytes = sum(extent.nbytes for extent in job.extents)
            if stream:
                torch.cuda.set_stream(stream)
            with torch.inference_mode():  # which is per thread, and the tensor may be made in it
                self._copy(job, buffer if nbytes == len(memory) else buffer[:nbytes])
        finally:
            self._free.put((buffer, memory))

    def _copy(self, job: Job, filled: Tensor) -> None:
        if job.dtype == job.into.dtype and not job.pitch:
            job.into.copy_(filled)
            return
        with self._scratch_lock:  # the stream's order does the rest
            stored = self._scratch[: len(filled)].copy_(filled).view(job.dtype)
            job.into.copy_(
                stored.as_strided(job.into.shape, (job.pitch, 1)) if job.pitch else stored
            )
