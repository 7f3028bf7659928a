"""The tokens and drafts that an engine is made to choose."""

import contextlib
import random
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.end_to_end.draft_logits.checkpoint import VOCABULARY, RandomModel

DRAFTS = 3

_ACCEPTED = {5: (0, 1, 2, 3, 0, 0), 21: (3, 3, 0, 2, 1, 0), 62: (1, 0, 3, 2, 2, 0)}
"""For each length of a prompt, how many drafts each step accepts."""

_LEAST_MARGIN = 0.08
"""Experts whose logits are closer may be ranked either way in 16 bits."""


class Step(TypedDict):
    tokens: list[int]
    """The prompt and the reply so far. In the first step, the reply is one token."""

    drafts: list[int]


def write_scripts(model: RandomModel) -> list[list[Step]]:
    """The steps of each reply. They are random, but no token is near a tie between experts."""
    rng, scripts = random.Random(0), []
    for length, counts in _ACCEPTED.items():
        tokens, steps = rng.sample(range(VOCABULARY), 2), []
        while _has_tie(model, tokens, [0]):
            tokens = rng.sample(range(VOCABULARY), 2)
        while len(tokens) <= length:
            _, tokens = _next_step(model, tokens, 0, 0, rng)
        for accepted in counts:
            step, tokens = _next_step(model, tokens, DRAFTS, accepted, rng)
            steps.append(step)
        scripts.append(steps)
    return scripts


def logits_of(model: RandomModel, scripts: list[list[Step]]) -> Tensor:
    """float32 [replies, steps, drafts, vocabulary]."""
    return torch.stack([torch.stack([model.draft_logits(**s) for s in steps]) for steps in scripts])


def _next_step(
    model: RandomModel, tokens: list[int], count: int, accepted: int, rng: random.Random
) -> tuple[Step, list[int]]:
    """Return a step with `count` drafts, and the tokens after it."""
    while True:
        *drafts, sample = rng.sample(range(VOCABULARY), count + 1)
        after = [*tokens, *drafts[:accepted], sample]
        if not (_has_tie(model, after, [0]) or (drafts and _has_tie(model, tokens, drafts))):
            return Step(tokens=tokens, drafts=drafts), after


def _has_tie(model: RandomModel, tokens: list[int], drafts: list[int]) -> bool:
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    if not routers:
        return False
    margins: list[float] = []

    def record(router: Any, inputs: tuple[Tensor]) -> None:
        best = F.linear(inputs[0], router.weight).topk(model.config["num_experts_per_tok"] + 1)
        margins.append(float((best.values[..., -2] - best.values[..., -1]).min()))

    with contextlib.ExitStack() as hooks:
        for router in routers:
            hooks.enter_context(router.register_forward_pre_hook(record))
        model.draft_logits(tokens, drafts)
    return min(margins) < _LEAST_MARGIN
