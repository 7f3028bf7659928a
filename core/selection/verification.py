"""Trying backends in child processes, unless the cache knows how that ends."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from core.device import Device
from core.isolation import Child, ChildError
from core.ops import LoadRequest, Request
from core.selection.discovery import Offer
from core.selection.judge import as_served
from core.selection.progress import Progress
from core.selection.verdicts import Job, Verdict, VerdictCache
from core.units import GiB

TRIAL = "core.testing.jobs:run_job"
"""By name, as only children import it."""

_MOST_CHILDREN, _CHILD_BYTES = 4, 3 * GiB

Task = tuple[Offer, Job]


class Verifier:
    def __init__(self, device: Device, max_batch: int) -> None:
        self.verdicts: dict[Job, Verdict] = {}
        self._device, self._max_batch = device, max_batch
        self._cache = VerdictCache(device)

    def tasks(self, offer: Offer, request: Request, cuda_graphs: bool) -> list[Task]:
        """What it takes to trust the backend with the request."""
        served = as_served(offer.backend, request)
        batch = min(self._max_batch, request.max_rows)
        graphs = cuda_graphs and offer.backend.capturable and not isinstance(request, LoadRequest)
        return [
            (offer, Job(backend=offer.name, request=served, max_batch=batch, captured=captured))
            for captured in ((False, True) if graphs else (False,))
        ]

    def failures(self, offer: Offer, request: Request, cuda_graphs: bool) -> list[str]:
        """As far as they are known."""
        if not self.verdicts:
            return []
        known = (self.verdicts.get(job) for _, job in self.tasks(offer, request, cuda_graphs))
        return [describe(verdict) for verdict in known if verdict and verdict.failure][:1]

    def recall(self, tasks: Sequence[Task]) -> None:
        for offer, job in tasks:
            if job not in self.verdicts and (verdict := self._cache.get(offer, job)):
                self.verdicts[job] = verdict

    def forget(self, tasks: Sequence[Task]) -> None:
        for offer, job in tasks:
            self._cache.forget(offer, job)

    def settle(self, tasks: Sequence[Task]) -> None:
        """Get a verdict for each. Backends do not share a child, so that none can spoil another."""
        self.recall(tasks)
        queues: dict[str, dict[Job, Offer]] = {}
        # Graphs go first, while any workspace that a backend's module keeps is still small.
        for offer, job in sorted(tasks, key=lambda task: not task[1].captured):
            if job not in self.verdicts:
                queues.setdefault(job.backend, {})[job] = offer
        if not queues:
            return
        with Progress(sum(map(len, queues.values())), self._device) as progress:
            if (workers := min(len(queues), _room_for_children(self._device))) > 1:
                self._side_by_side(list(queues.values()), workers, progress)
            for queue in queues.values():
                with Child() as child:
                    for job, offer in queue.items():
                        if job not in self.verdicts:
                            self._keep(offer, job, self._try(child, job, progress), progress)

    def _side_by_side(
        self, queues: list[dict[Job, Offer]], workers: int, progress: Progress
    ) -> None:
        """Most of the time goes on compiling. Only passes count: a failure may be the crowd's."""

        def work(queue: dict[Job, Offer], child: Child) -> None:
            with child:
                for job, offer in queue.items():
                    if (verdict := self._try(child, job, progress)).failure:
                        return
                    self._keep(offer, job, verdict, progress)

        children = [Child() for _ in queues]
        with ThreadPoolExecutor(workers) as pool:
            try:
                list(pool.map(work, queues, children))
            finally:
                for child in children:
                    child.is_wanted = False

    def _try(self, child: Child, job: Job, progress: Progress) -> Verdict:
        show = functools.partial(progress.show, job.backend)
        show("starting")
        try:
            child.call(TRIAL, job, self._device, on_step=show)
        except ChildError as error:
            return Verdict(str(error), error.lasting)
        return Verdict(None)

    def _keep(self, offer: Offer, job: Job, verdict: Verdict, progress: Progress) -> None:
        self.verdicts[job] = verdict
        if verdict.lasting:
            self._cache.put(offer, job, verdict)
        progress.advance()


def describe(verdict: Verdict) -> str:
    if verdict.failure is None:
        return "passed"
    return f"{'failed verification' if verdict.lasting else 'was not verified'}: {verdict.failure}"


def _room_for_children(device: Device) -> int:
    memory = min(device.available_bytes, psutil.virtual_memory().available)
    return min(_MOST_CHILDREN, (os.cpu_count() or 1) // 2, memory // _CHILD_BYTES)
