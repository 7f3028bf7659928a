"""Threads that each fill a pinned buffer from the files, and copy it to the device.

A read leaves the CPU's caches cold, so the Python between two reads is slow, and it holds the GIL.
That is why these are bare threads and queues, and not an executor with its futures.
"""

import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue

import torch
from torch import Tensor

from archfit_direct_load.files import FALLBACK_HINT, Files
from archfit_direct_load.jobs import Job
from core import ArchfitError
from core.cuda.pinned import Pinned

Outcomes = SimpleQueue[Exception | None]


class Ring:
    """The staging buffers and their threads. It also works on CPU tensors, for tests."""

    def __init__(self, files: Files, buffers: int, capacity: int, where: torch.device) -> None:
        self._files, self._where, self._is_closed = files, where, False
        self._memory = Pinned(buffers * capacity, where, f"the loader ({FALLBACK_HINT})")
        self._scratch = torch.empty(capacity, dtype=torch.uint8, device=where)
        self._scratch_lock = threading.Lock()
        self._queue: SimpleQueue[tuple[Job, torch.cuda.Stream | None, Outcomes] | None]
        self._queue = SimpleQueue()
        self._idle = list(self._memory.bytes.split(capacity))
        self._threads: list[threading.Thread] = []

    def submit(self, jobs: Iterable[Job]) -> Callable[[], None]:
        """Queue jobs on the caller's stream, and return a function that waits for them.

        That function raises the first failure.
        """
        stream = torch.cuda.current_stream(self._where) if self._where.type == "cuda" else None
        outcomes: Outcomes = SimpleQueue()
        left, failure = 0, None
        for job in jobs:
            self._queue.put((job, stream, outcomes))
            left += 1
            if self._idle:
                self._add_thread()

        def wait() -> None:
            nonlocal left, failure
            while left and failure is None:
                failure, left = outcomes.get(), left - 1
            if failure is not None:
                raise failure

        return wait

    def close(self) -> None:
        self._is_closed = True
        for _ in self._threads:
            self._queue.put(None)
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()

    def _add_thread(self) -> None:
        buffer = self._idle.pop()
        thread = threading.Thread(target=self._work, args=[buffer], name="direct_load", daemon=True)
        # Record the thread first, since an interrupt can arrive during a start that succeeds.
        self._threads.append(thread)
        try:
            thread.start()
        except RuntimeError as error:
            raise ArchfitError(
                f"the loader cannot start a thread ({error}); {FALLBACK_HINT}"
            ) from error

    @torch.inference_mode()  # The mode is per thread, and the tensors may have been made in it.
    def _work(self, buffer: Tensor) -> None:
        memory, current = buffer.numpy().data, None
        while (item := self._queue.get()) is not None:
            job, stream, outcomes = item
            try:
                if self._is_closed:
                    raise ArchfitError("the load was closed before it had finished")
                if stream is not None and stream is not current:
                    torch.cuda.set_stream(current := stream)
                nbytes = self._files.read(job.extents, memory)
                self._copy(job, buffer if nbytes == len(memory) else buffer[:nbytes])
                del item, job  # Otherwise an idle thread would keep the tensor alive.
                outcomes.put(None)
            except Exception as error:
                # Whoever keeps the error would keep this frame, with its buffer and its tensor.
                error.__traceback__ = error.__cause__ = error.__context__ = None
                outcomes.put(error)

    def _copy(self, job: Job, filled: Tensor) -> None:
        """Copy synchronously, so that the buffer can be refilled. Other threads read meanwhile."""
        if job.dtype == job.into.dtype and not job.pitch:
            job.into.copy_(filled)
            return
        with self._scratch_lock:
            stored = self._scratch[: len(filled)].copy_(filled).view(job.dtype)
            job.into.copy_(
                stored.as_strided(job.into.shape, (job.pitch, 1)) if job.pitch else stored
            )
            if stored.is_cuda:  # The scratch's next user may be on another stream.
                torch.cuda.current_stream(self._where).synchronize()
