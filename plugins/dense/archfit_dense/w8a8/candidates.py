"""The few tactics worth timing for a shape, the likeliest first."""

import itertools
from collections.abc import Iterator

from archfit_dense.w8a8.layout import BAND_ROWS, grid
from archfit_dense.w8a8.tactic import Tactic
from core import Device
from core.cuda.sizes import divide_up
from core.ops import GemmRequest

_TIMED = 6


def candidates(request: GemmRequest, device: Device, rows: int) -> list[Tactic]:
    rows = min(rows, BAND_ROWS)
    return sorted(space(request, device, rows), key=lambda t: _estimate(t, request, device, rows))[
        :_TIMED
    ]


def space(request: GemmRequest, device: Device, rows: int) -> Iterator[Tactic]:
    is_hopper = device.arch == "sm_90"
    product = "wgmma" if is_hopper else "mma"
    shapes: list[Tactic] = []
    if rows <= 256:
        widest = min(max(rows, 8), 64)
        for tokens, strips, teams, split, resident in itertools.product(
            {widest},
            (4, 8) if is_hopper else (1, 2, 4),
            (1, 2) if is_hopper else (1, 2, 4, 8),
            (1, 2, 3, 4, 6, 8) if is_hopper else (1,),
            (1, 2),
        ):
            if 4 <= strips * teams <= 8 and (
                tokens < 64 or resident == 1 or (strips * teams == 4 and False)
            ):
                shapes.append(
                    Tactic(product, tokens, 0, strips, teams, split, False, resident, rows == 1)
                )
    if rows > 64 and is_hopper:
        shapes += [
            Tactic(product, t, 0, 8, paired=p)
            for t in (64, 80, 96, 112, 128)
            for p in (False, True)
        ]
        shapes += [
            Tactic(product, 128, 0, s, 8 // s, split)
            for s in (4, 8)
            for split in (1, 2, 3, 4)
            if rows <= 512 and (s, split) != (8, 1)
        ]
    if rows > 64 and not is_hopper:
        yield from (Tactic("triton", tokens, 3) for tokens in (128, 64))
    for shape in shapes:
        lone = grid(request)[1] * shape.lone
        deepest = (shape._replace(stages=n * shape.teams) for n in range(24 // shape.teams, 1, -1))
        yield from itertools.islice((t for t in deepest if t.fits(device, lone)), 1)


def _estimate(tactic: Tactic, request: GemmRequest, device: Device, rows: int) -> float:
    waves = divide_up(tactic.tiles(request, rows) * tactic.cluster, device.multiprocessors)
    return waves * tactic.strips * (tactic.tokens + 64) / tactic.split
