"""Trying backends in child processes, unless the cache knows how that ends."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from core.device import Device
from core.isolation import Child, ChildError
from core.ops import LoadRequest, Request
from core.selection.discovery import Offer
from core.selection.judge import as_served
from core.selection.verdicts import Job, Verdict, VerdictCache

TRIAL = "core.testing.jobs:run_job"
"""By name, as only children import it."""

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
        """Get a verdict for each."""
        self.recall(tasks)
        unique = {job: offer for offer, job in tasks if job not in self.verdicts}
        # Graphs go first, while any workspace that the backend's module keeps is still small.
        jobs = sorted(unique, key=lambda job: (job.backend, job.request.op, not job.captured))
        if not jobs:
            return
        with _progress(len(jobs), self._device) as show:
            for _, group in groupby(jobs, key=lambda job: job.backend):
                with Child() as child:  # one each, so that no backend can spoil another's trial
                    for job in group:
                        self._try(child, unique[job], job, show(job))

    def _try(self, child: Child, offer: Offer, job: Job, on_step: Callable[[str], None]) -> None:
        try:
            child.call(TRIAL, job, self._device, on_step=on_step)
            verdict = Verdict(None)
        except ChildError as error:
            verdict = Verdict(str(error), error.lasting)
        self.verdicts[job] = verdict
        if verdict.lasting:
            self._cache.put(offer, job, verdict)


def describe(verdict: Verdict) -> str:
    if verdict.failure is None:
        return "passed"
    return f"{'failed verification' if verdict.lasting else 'was not verified'}: {verdict.failure}"


@contextlib.contextmanager
def _progress(total: int, device: Device) -> Iterator[Callable[[Job], Callable[[str], None]]]:
    """A bar on a terminal or in a notebook, and elsewhere a line for each backend."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    is_live = console.is_terminal or console.is_jupyter
    columns = (progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), "{task.description}")
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not is_live
    ) as bar:
        task = bar.add_task("", total=total)
        started: list[str] = []

        def show(job: Job) -> Callable[[str], None]:
            title = f"verifying {job.backend} on {device}"
            if not is_live and title not in started:
                console.out(title, highlight=False)
            bar.update(task, completed=len(started), description=title)
            started.append(title)
            return lambda step: bar.update(task, description=f"{title}: {step}")

        yield show
