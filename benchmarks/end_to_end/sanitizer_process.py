"""Every kind of step on a tiny hybrid model: a program for compute-sanitizer to watch.

python -m benchmarks.end_to_end.sanitizer_process DEVICE STEP_TOKENS graphs|eager
"""

import contextlib
import faulthandler
import random
import sys
from collections import Counter
from collections.abc import Iterable

import attrs
from cuda.bindings import driver

import core
from benchmarks.common.context import TINY
from core.checkpoint.random import random_weights
from core.engine.engine import Engine
from core.engine.sampling_params import SamplingParams
from core.engine.scheduler import Step
from core.engine.sequence import Sequence

KINDS = ("decode", "padded decode", "mixed", "chunk", "several prompts", "preempted")

_REQUESTS = ((31, 8), (144, 8), (1, 9), (17, 3), (2, 7), (65, 5), (15, 6), (189, 3))
"""Tokens in and out. The first two outgrow the pool, and the last fills the context."""

_SAMPLINGS = (
    SamplingParams(),
    SamplingParams(temperature=0.8, top_k=40, top_p=0.9, repetition_penalty=1.1, logit_bias={0: 1}),
)
_MAX_BATCH, _MAX_CONTEXT = 4, 192
_TIMEOUT_SECONDS = 300


def exercise(device: str, step_tokens: int, graphs: bool) -> Counter[str]:
    """How many steps there were of each kind. The pool holds one context, to force preemption."""
    selection = core.select_backends(
        TINY,
        device=device,
        max_batch=_MAX_BATCH,
        max_context=_MAX_CONTEXT,
        max_step_tokens=step_tokens,
        cuda_graphs=graphs,
        verify="never",  # its trials would run in other processes
    )
    model, rng = selection.model, random.Random(0)
    assert model is not None
    memory = attrs.evolve(selection.memory, group_pages=(model.context_pages,))
    selection = attrs.evolve(selection, memory=memory)
    weights, kinds = random_weights(selection.device.torch_device), Counter[str]()
    with contextlib.closing(Engine(selection, model, weights)) as engine:
        for params in _SAMPLINGS:
            sequences = [
                Sequence(rng.choices(range(model.vocabulary), k=old), old + new, params)
                for old, new in _REQUESTS
            ]
            kinds += _count_kinds(engine.generate(sequences))
        if not engine.logits(sequences[0].tokens).isfinite().all():
            raise core.ArchfitError("the logits are not finite")
    if missing := [kind for kind in KINDS if not kinds[kind]]:
        raise core.ArchfitError(f"the run had no step of these kinds: {', '.join(missing)}")
    return kinds


def _count_kinds(steps: Iterable[Step]) -> Counter[str]:
    kinds, begun = Counter[str](), set[Sequence]()
    for step in steps:
        prompts = [span for span in step.spans if span.count > 1]
        beginning = {
            s for s, span in zip(step.sequences, step.spans, strict=True) if not span.start
        }
        kinds["decode"] += step.is_decode
        kinds["padded decode"] += step.is_decode and len(step.spans) == _MAX_BATCH - 1
        kinds["mixed"] += 0 < len(prompts) < len(step.spans)
        kinds["chunk"] += any(span.start for span in prompts)
        kinds["several prompts"] += len(prompts) > 1
        kinds["preempted"] += bool(beginning & begun)
        begun |= beginning
    return kinds


if __name__ == "__main__":
    faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
    # Its first call probes for functions that an older driver lacks. Once CUDA has started,
    # memcheck would count each of those as an error.
    driver.cuDriverGetVersion()
    print(dict(exercise(sys.argv[1], int(sys.argv[2]), graphs=sys.argv[3] == "graphs")))
