"""Layers whose kernel only reports what it was given, and a model of what that should be."""

import functools
from collections import OrderedDict
from typing import NamedTuple

import torch

from core.ops import Moe, PlacementRequest, Traffic
from core.testing.tensors import as_bytes
from core.testing.trial import offer_for
from support.rig import WHERE, here

BACKEND = "moe_offload.lru"
STRAYS = [-1, -7, -(2**31), 2**31 - 1]


@functools.cache
def placement(experts):
    request = PlacementRequest(dtype="float16", experts=experts, top_k=1)
    return offer_for(BACKEND, request).build(request, None, here())


def random_banks(experts, sizes):
    """With that many bytes for an expert."""
    return tuple(torch.randint(256, (experts, n), dtype=torch.uint8, device=WHERE) for n in sizes)


def random_ids(rows, top_k, experts, among=None):
    """With repeats, and about one stray in ten."""
    ids = torch.randperm(experts)[torch.randint(among or experts, (rows, top_k))]
    strays = torch.tensor([*STRAYS, experts])[torch.randint(len(STRAYS) + 1, ids.shape)]
    return torch.where(torch.rand(ids.shape) < 0.1, strays, ids).int().to(WHERE)


class Seen(NamedTuple):
    slot_ids: torch.Tensor
    waves: list[torch.Tensor]
    slots: list[torch.Tensor]
    """The bytes [slots, all banks] when each wave was taken."""


def report(banks, x, ids, shares, waves=None):
    seen = Seen(ids, [], [])
    for wave in [ids] if waves is None else waves:
        seen.waves.append(wave)
        seen.slots.append(torch.cat([as_bytes(bank) for bank in banks], dim=1))
    return seen


def reporter(banks, run=report, run_in_waves=report):
    return Moe(banks=banks, route=None, run=run, run_in_waves=run_in_waves)


def call(layer, ids):
    return layer.run(layer.banks, None, ids, None)


class Lru:
    """Exact LRU. Within a call, hits are used before misses, and lower ids before higher ones."""

    def __init__(self, slots, experts):
        self.slot_of = OrderedDict(((None, slot), slot) for slot in range(slots))
        self.experts, self.hits, self.misses = experts, 0, 0

    def use(self, layer, ids):
        """Gives the experts that hit, and those that missed."""
        routed = sorted({e for e in ids.flatten().tolist() if 0 <= e < self.experts})
        hits = [e for e in routed if (layer, e) in self.slot_of]
        misses = [e for e in routed if (layer, e) not in self.slot_of]
        for expert in hits:
            self.slot_of.move_to_end((layer, expert))
        for expert in misses:
            self.slot_of[layer, expert] = self.slot_of.popitem(last=False)[1]
        self.hits, self.misses = self.hits + len(hits), self.misses + len(misses)
        return hits, misses


class Rig:
    """A pool with layers in it, held against the model."""

    def __init__(self, experts, slots, layers=3, sizes=(1040, 4, 37)):
        self.pool, self.model = placement(experts)(slots), Lru(slots, experts)
        self.banks = [random_banks(experts, sizes) for _ in range(layers)]
        self.layers = [self.pool.place(reporter(banks)) for banks in self.banks]
        self._slots = torch.zeros(slots, sum(sizes), dtype=torch.uint8, device=WHERE)

    def run(self, nth, ids):
        seen = call(self.layers[nth], ids)
        self.check(nth, ids, seen)
        return seen

    def advance(self, nth, ids):
        """Takes the model through a call. Gives the slots that hit, and those that missed."""
        hits, misses = self.model.use(nth, ids)
        hit_slots, filled = ([self.model.slot_of[nth, e] for e in part] for part in (hits, misses))
        if misses:
            self._slots[filled] = torch.cat([bank[misses] for bank in self.banks[nth]], dim=1)
        return hit_slots, filled

    def check(self, nth, ids, seen):
        hit_slots, filled = self.advance(nth, ids)
        slot_ids = [self.model.slot_of.get((nth, e), -1) for e in ids.flatten().tolist()]
        assert (seen.slot_ids.shape, seen.slot_ids.dtype) == (ids.shape, torch.int32)
        assert seen.slot_ids.flatten().tolist() == slot_ids
        assert torch.equal(seen.slots[-1], self._slots)  # so nothing else has moved
        if len(seen.waves) == 1:
            return
        size = -(-len(filled) // (len(seen.waves) - 1))
        dealt = [hit_slots, *(filled[n * size :][:size] for n in range(len(seen.waves) - 1))]
        for wave, slots, own in zip(seen.waves, seen.slots, dealt, strict=True):
            members = set(own)
            assert wave.shape == ids.shape
            assert wave.flatten().tolist() == [s if s in members else -1 for s in slot_ids]
            assert not own or torch.equal(slots[own], self._slots[own])

    def check_traffic(self):
        hits, misses = self.model.hits, self.model.misses
        assert self.pool.traffic() == Traffic(hits, misses, misses * self._slots.shape[1])
