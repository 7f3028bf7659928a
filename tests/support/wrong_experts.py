"""The source of a plugin with a right placement, and placements and MoE kernels with one fault."""

import functools

import attrs
import torch

import core
from core.ops import Moe, Traffic
from core.ops.moe import reference_moe

ARCHFIT_API = 1


class Right:
    """Plain torch, and first in, first out."""

    def __init__(self, request, slots):
        self.experts, self.owners, self.next = request.experts, [None] * slots, 0
        self.slots, self.hits, self.misses = None, 0, 0

    def place(self, moe):
        host = self.take(moe.banks)
        self.slots = self.slots or [
            b.new_zeros((len(self.owners), *b.shape[1:])) for b in moe.banks
        ]
        return Moe(banks=(), route=moe.route, run=functools.partial(self.run, moe.run, host))

    def traffic(self):
        return Traffic(self.hits, self.misses)

    def take(self, banks):
        return [bank.to("cpu", copy=True) for bank in banks]

    def key(self, host, expert):
        return id(host), expert

    def fetch(self, host, expert, slot):
        for slots, bank in zip(self.slots, host, strict=True):
            slots[slot] = bank[expert]

    def run(self, run, host, banks, x, ids, shares):
        routed = {self.key(host, e): e for e in ids.unique().tolist() if 0 <= e < self.experts}
        slot_ids = torch.full_like(ids, -1)
        for key, expert in routed.items():
            if key in self.owners:
                self.hits += 1
            else:
                self.misses += 1
                self.owners[slot := self.victim(routed)] = key
                self.fetch(host, expert, slot)
            slot_ids[ids == expert] = self.owners.index(key)
        return run(tuple(self.slots), x, slot_ids, shares)

    def victim(self, needed):
        while True:
            self.next = (self.next + 1) % len(self.owners)
            if self.owners[self.next] not in needed:
                return self.next


class EvictsWhatItNeeds(Right):
    def victim(self, needed):
        return super().victim([])


class MixesLayersUp(Right):
    def key(self, host, expert):
        return expert


class DropsAnOddByte(Right):
    def fetch(self, host, expert, slot):
        super().fetch(host, expert, slot)
        for slots in self.slots:
            if slots[slot].nbytes % 2:
                slots[slot, -1] = 0


class KeepsTheDevicesBanks(Right):
    def take(self, banks):
        return list(banks)


class ClampsStrays(Right):
    def run(self, run, host, banks, x, ids, shares):
        return super().run(run, host, banks, x, ids.clamp(0, self.experts - 1), shares)


class CountsNoHits(Right):
    def traffic(self):
        return Traffic(0, self.misses)


def reads_ahead_of_its_waves(moe):
    return attrs.evolve(moe, run_in_waves=lambda *arguments: moe.run(*arguments[:-1]))


def rounds_otherwise_in_waves(moe):
    def run_in_waves(*arguments):
        y = moe.run_in_waves(*arguments)
        return y.nextafter(2 * y)

    return attrs.evolve(moe, run_in_waves=run_in_waves)


def takes_one_wave(moe):
    return attrs.evolve(moe, run_in_waves=lambda *a: moe.run_in_waves(*a[:-1], [next(a[-1])]))


def spreads_nan(moe):
    return attrs.evolve(moe, run=lambda *arguments: moe.run(*arguments) + 0 * arguments[-1].sum())


def needs_a_row(moe):
    return attrs.evolve(moe, run=lambda *a: moe.run(*a) if len(a[1]) else a[1].new_empty(0))


def backend(name, build):
    declared = {"priority": -5, "targets": ["cpu", "sm_70"], "dtypes": ["float32", "float16"]}
    return core.Backend(name=name, build=build, capturable=False, **declared)


@core.hookimpl
def placement_backends():
    def offer(pool):
        return backend(pool.__name__, lambda request, *_: functools.partial(pool, request))

    return [offer(pool) for pool in (Right, *Right.__subclasses__())]


@core.hookimpl
def moe_backends():
    def offer(spoil):
        return backend(spoil.__name__, lambda *given: spoil(reference_moe(*given[:2])))

    waves = [reads_ahead_of_its_waves, rounds_otherwise_in_waves, takes_one_wave]
    return [offer(spoil) for spoil in (*waves, spreads_nan, needs_a_row)]
