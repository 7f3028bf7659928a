"""The group index (g_idx) and the zero points that GPTQ and compressed-tensors store with int4."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from core.checkpoint.parameters import Rule, Stored
from core.formats.act_order import group_sizes


def scattered(name: str, inputs: int, group: int) -> Stored:
    """The index of weights in activation order. A rank checks all of it, and keeps its slice."""
    return Stored(name, (inputs,), torch.int32, rule=_equal_groups(group), cut=_cut)


def consecutive(name: str, inputs: int, group: int | None, key: str) -> Stored:
    """The index that the config implies, unless its `key` asks for activation order."""
    return Stored(name, (inputs,), torch.int32, rule=_in_order(group or inputs, key))


@functools.cache
def all_eight(offset: int, key: str) -> Rule:
    """The rule for packed zero points, stored less `offset`, that `key` says are symmetric."""
    problem = f"has other zero points than 8 (stored as {8 - offset}), though {key} is true"
    return Rule(lambda words: words.view(torch.uint8) == (8 - offset) * 0x11, problem)


@functools.cache
def _equal_groups(group: int) -> Rule:
    def holds(g_idx: Tensor) -> Tensor:
        return group_sizes(g_idx, g_idx.shape[-1] // group) == group

    return Rule(holds, f"does not give every group {group} inputs, as group_size says")


@functools.cache
def _in_order(group: int, key: str) -> Rule:
    def holds(g_idx: Tensor) -> Tensor:
        return g_idx == torch.arange(g_idx.shape[-1], device=g_idx.device) // group

    problem = f"does not list consecutive groups of {group}, as group_size and {key} say"
    return Rule(holds, problem)


@functools.cache
def _cut(outputs: range, inputs: range) -> Callable[[Tensor], Tensor]:
    return lambda g_idx: g_idx[:, inputs.start : inputs.stop]
