"""Launches both kernels on ragged sizes: a script for compute-sanitizer to watch."""

import torch
from offload_rig import Lru, call, placement, random_ids, reporter

from archfit_moe_offload.pool import WAVE_ROWS
from support.rig import WHERE

EXPERTS, SLOTS, SIZES = 261, 263, (1040, 4, 37)


def read_back(banks, x, ids, shares, waves=()):
    """With copies alone, so that the tools watch no kernel of torch's."""
    for wave in waves:
        wave.cpu()
    return ids.cpu(), torch.cat([bank.cpu() for bank in banks], dim=1)


def main():
    pool, model = placement(EXPERTS)(SLOTS), Lru(SLOTS, EXPERTS)
    experts = torch.randint(256, (2, EXPERTS, sum(SIZES)), dtype=torch.uint8)
    banks = [tuple(b.contiguous().to(WHERE) for b in e.split(SIZES, dim=1)) for e in experts]
    layers = [pool.place(reporter(own, read_back, read_back)) for own in banks]
    # Enough uses to fill the log, and some calls without a miss.
    for nth, rows in [(0, 1), (0, WAVE_ROWS + 1), (1, 100), (1, 333), (1, 333), (1, 3), (0, 99)]:
        ids = random_ids(rows, 7, EXPERTS)
        slot_ids, slots = call(layers[nth], ids)
        model.use(nth, ids := ids.cpu())
        routed = slot_ids >= 0
        assert torch.equal(slots[slot_ids[routed]], experts[nth, ids[routed]])
    assert pool.traffic()[:2] == (model.hits, model.misses)


if __name__ == "__main__":
    main()
