"""For tests of the backends that only Hopper runs."""

import contextlib
import copy
from unittest import mock

import attrs
import pytest
import torch
import torch.nn.functional as F

import core
from core import testing
from core.cuda import Kernel, kernel
from core.device import PROFILES
from core.ops import Batch, DenseWeight, GemmWeights
from core.testing.exercises import Call, Reach, exercise_for
from core.testing.tensors import Rng, leaves, same_bits
from core.testing.trial import offer_for
from support.rig import WHERE


def kit_cases(backend, requests, compiled):
    """Only the first request is captured, since that takes a process."""
    first = testing.cases(backend, requests[:1], compiled=compiled)
    others = testing.cases(backend, requests[1:], compiled=[])
    return [
        pytest.param(case, id=case.name, marks=[] if "-compiles-" in case.name else pytest.mark.gpu)
        for case in first + [case for case in others if "-results-" in case.name]
    ]


def verdicts(request, device="h200"):
    """The winner, and the others' reasons."""
    (choice,) = core.select_backends(requests=[request], device=device).to_dict()["choices"]
    return choice["backend"], {lost["backend"]: lost["reasons"] for lost in choice["rejected"]}


def batch_of(trial, shares):
    """Unlike the exercise's own calls, this is not cut down to size."""
    return Call(f"{len(shares)} sequence(s)", lambda: trial.exercise.arguments(shares))


def unaligned(call):
    """With tensors that start at an odd place, have odd strides, and lie between NaNs."""

    def shift(value):
        if not torch.is_tensor(value):
            return value
        after = 2 + value.shape[-1] % 2
        return F.pad(value, (1, after), value=torch.nan)[..., 1:-after]

    return Call(f"{call.label}, unaligned", lambda: tuple(map(shift, call.make_arguments())))


@contextlib.contextmanager
def cluster_sizes():
    """Gives a set that those of all launches are added to."""
    sizes, launch = set(), Kernel.launch

    def watched(self, *arguments, cluster=1, **keywords):
        sizes.add(cluster)
        launch(self, *arguments, cluster=cluster, **keywords)

    with mock.patch.object(Kernel, "launch", watched):
        yield sizes


@contextlib.contextmanager
def dry_run():
    """Nothing is compiled or launched. Gives a set that every kernel's recipe is added to."""
    recipes = set()
    with (
        mock.patch.object(kernel, "_cubin", lambda *recipe: recipes.add(recipe)),
        mock.patch.object(Kernel, "launch"),
    ):
        yield recipes


def recipes_of(backend, request, profile):
    """The source and the macros of each CUDA kernel that the backend builds for a card."""
    exercise = exercise_for(request, Rng(torch.device("cpu")), Reach(rows=1, sequences=1))
    with dry_run() as recipes:
        offer_for(backend, request).build(request, exercise.weights(), PROFILES[profile])
    return [(source, dict(defines)) for source, _, defines in recipes]


def decode_on_paper(backend, request, row_counts):
    """For a `dry_run` on an H200. Past one row, a projection's norm is Triton's, and left out."""
    exercise = exercise_for(request, Rng(torch.device("cpu")), Reach(rows=64, sequences=64))
    if request.op == "gemm":
        norm = request.norm if max(row_counts) == 1 else None
        request = attrs.evolve(request, norm=norm, bias=False)
        values = torch.empty(request.out_features, request.in_features, dtype=request.dtype)
        weights = GemmWeights(DenseWeight(values), norm=values[0] if norm else None)
        steps = [exercise.step(n)[0] for n in row_counts]
    else:
        weights, steps = exercise.weights(), [exercise.call("", [(1, 1)] * n) for n in row_counts]
    op = offer_for(backend, request).build(request, weights, PROFILES["h200"])
    for step in steps:
        op(*step.make_arguments())


def check_consecutive_decodes(trial, starts, steps):
    """In one graph, a step's kernels start while the step before is still writing the state."""
    whole = batch_of(trial, [(start, steps) for start in starts])
    *inputs, before, batch = arguments = whole.make_arguments()
    batches = [
        Batch.pack([attrs.evolve(s, start=s.start + step, count=1) for s in batch.spans], WHERE)
        for step in range(steps)
    ]
    # Copied beforehand: any kernel between two steps would keep them apart.
    tokens = [[x if x is None else x[step::steps].clone() for x in inputs] for step in range(steps)]

    def decode(state, between):
        results = []
        for own, step in zip(tokens, batches, strict=True):
            results.append(trial.op(*own, state, step))
            between()
        return torch.stack(results, 1).flatten(0, 1)

    after = copy.deepcopy(before)
    expected = decode(after, torch.cuda.synchronize)
    trial.compare("token by token", whole, arguments, (*inputs, after, batch), expected)
    check_replays(lambda state: decode(state, lambda: None), before, expected, after)


def check_replays(run, before, expected, after):
    """In every replay, `run` must give `expected` and turn the state `before` into `after`."""
    replayed = copy.deepcopy(before)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run(replayed)
    for _ in range(20):
        for pool, original in zip(leaves(replayed), leaves(before), strict=True):
            pool.copy_(original)
        graph.replay()
        assert same_bits((found, replayed), (expected, after))
