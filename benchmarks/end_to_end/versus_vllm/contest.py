"""One model's engines, which take turns on each cell."""

import functools
import statistics
from collections import defaultdict

import attrs

from benchmarks.common.prompts import Prompts
from benchmarks.end_to_end.versus_vllm.cells import Cell, Run, Sizes, require_sound_outputs
from benchmarks.end_to_end.versus_vllm.worker import Worker


@attrs.frozen
class Contest:
    model: str
    vocabulary: int
    ours: Worker
    theirs: Worker
    timeout: float
    """The most seconds that one piece of work may take."""

    def check(self, sizes: Sizes) -> None:
        for worker in self._standing():
            with worker.retiring_on_failure():
                found = require_sound_outputs(self._run(worker), sizes, Prompts(self.vocabulary))
                print(f"{worker.name}: finite logits, and {found}", flush=True)

    def measure(self, cell: Cell, rounds: int) -> None:
        """Print each engine's median and range. An engine that fails has no figure."""
        for worker in self._standing():
            with worker.retiring_on_failure():
                cell.warm_up(self._run(worker))
        rates = defaultdict(list)
        for _ in range(rounds):
            for worker in self._standing():
                with worker.retiring_on_failure():
                    rates[worker].append(cell.rate(self._run(worker)))
        ours, theirs = (
            "failed" if worker.has_failed else _summary(rates[worker])
            for worker in (self.ours, self.theirs)
        )
        line = f"{self.model}, {cell.name}: archfit {ours}, vLLM {theirs}"
        if not (self.ours.has_failed or self.theirs.has_failed):
            ratio = statistics.median(rates[self.ours]) / statistics.median(rates[self.theirs])
            line += f", ratio {ratio:.3f}"
        print(line, flush=True)

    def _standing(self) -> list[Worker]:
        return [worker for worker in (self.ours, self.theirs) if not worker.has_failed]

    def _run(self, worker: Worker) -> Run:
        return functools.partial(worker.run, timeout=self.timeout)


def _summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f})"
