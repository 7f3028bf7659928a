"""A placement plugin that runs on the CPU: first in, first out, with ids read on the host."""

import attrs
import torch

import core
from core import ops

ARCHFIT_API = 1
DECLARED = {}


class Pool:
    def __init__(self, slots):
        self.slots, self.banks, self.keys = slots, None, [None] * slots
        self.host, self.counts, self.turn = [], ops.Traffic(), 0

    def place(self, moe):
        layer, kernel = len(self.host), moe.run
        self.host.append([bank.clone() for bank in moe.banks])

        def run(banks, x, ids, shares):
            slot_ids = self.fetch(layer, ids)
            return kernel(self.banks, x, slot_ids, shares)

        return attrs.evolve(moe, banks=(), run=run, run_in_waves=None)

    def fetch(self, layer, ids):
        host, wanted = self.host[layer], [(layer, expert) for expert in ids.unique().tolist()]
        self.banks = self.banks or tuple(b.new_zeros((self.slots, *b.shape[1:])) for b in host)
        missing = [key for key in wanted if key not in self.keys]
        for key in missing:
            while self.keys[self.turn] in wanted:
                self.turn = (self.turn + 1) % self.slots
            self.keys[self.turn] = key
            for slots, bank in zip(self.banks, host, strict=True):
                slots[self.turn] = bank[key[1]]
            self.turn = (self.turn + 1) % self.slots
        hits, misses, moved = self.counts
        moved += len(missing) * sum(bank[0].nbytes for bank in host)
        self.counts = ops.Traffic(hits + len(wanted) - len(missing), misses + len(missing), moved)
        found = [self.keys.index((layer, expert)) for expert in ids.flatten().tolist()]
        return torch.tensor(found, dtype=ids.dtype).view(ids.shape)

    def traffic(self):
        return self.counts


@core.hookimpl
def placement_backends():
    declared = {
        "build": lambda request, weights, device: Pool,
        "priority": 1000,
        "targets": ["cpu"],
        "tested_on": ["cpu"],
        "capturable": True,
        "dtypes": ["float32", "bfloat16", "float16"],
    }
    return [core.Backend(name="fifo", **declared | DECLARED)]
