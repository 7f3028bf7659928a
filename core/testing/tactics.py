"""Trying every tactic in a child, before the tuner runs them in the user's own process.

The tuner weeds out those that are wrong on the plain product. It cannot survive one that crashes,
nor see one that goes wrong only with the norm or the epilogue.
"""

import copy
import functools
from collections.abc import Callable

from core.isolation import Finding, Phase
from core.ops import Request
from core.testing.trial import Trial, Workload
from core.tuning.tactics import Tactic
from core.tuning.tunable import Tunable
from core.tuning.tuner import attempt, specialize_each


def tactic_cases(tunable: Tunable, request: Request) -> list[tuple[Tactic, int]]:
    """Each tactic, with the largest row count for which it is a candidate."""
    listed = ((t, key.max_rows) for key in tunable.keys(request) for t in tunable.candidates(key))
    cases = {repr(tactic): (tactic, min(rows, request.max_rows)) for tactic, rows in listed}
    return list(cases.values())


def check_tactics(trial: Trial, tunable: Tunable, request: Request) -> None:
    """Try each tactic, and excuse one that the tuner would leave out."""
    cases = tactic_cases(tunable, request)
    tactics = [tactic for tactic, _ in cases]

    @functools.cache
    def examiner(request: Request) -> Callable[[Tactic, int], str | None]:
        trial.report("making random weights", Phase.OURS)
        work = Workload(request, tunable.device, tunable.quantizes_inputs)
        weights = copy.deepcopy(work.weights)
        specialize = trial.attempt("being built", lambda: tunable.pack(request, weights))
        by_tactic = trial.attempt(
            "compiling tactics", lambda: specialize_each(specialize, tactics, tunable.device)
        )

        def fault(tactic: Tactic, rows: int) -> str | None:
            if isinstance(op := by_tactic[repr(tactic)], str):
                return op
            # Run it once alone first, so that a device fault or a hang is blamed on this tactic.
            trial.attempt(f"running {tactic}", lambda: attempt(lambda: work.run(op, rows)))
            return attempt(lambda: work.check(op, rows))

        return fault

    plain = tunable.key(request, request.max_rows)
    for tactic, rows in cases:
        if (fault := examiner(request)(tactic, rows)) and not examiner(plain)(tactic, rows):
            raise Finding(f"with {tactic}, which tuning may choose, {fault}")
