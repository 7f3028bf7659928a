"""A placement: layers in a pool too small for them must match resident ones bit for bit."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from core import ops
from core.isolation import Finding
from core.testing.exercises.base import Call, Exercise
from core.testing.tensors import Rng, as_bytes, poison

_FORMS = [
    (torch.float16, (24, 40)),
    (torch.float32, ()),
    (torch.uint8, (37,)),
    (torch.float8_e4m3fn, (3, 50)),
    (torch.int32, (256,)),
]
"""The dtype and shape of an expert in each bank: large and aligned ones, a scalar, and odd ones."""

_LAYERS, _VISITS = 3, (0, 1, 1, 2, 0)
_HIDDEN = 4


class _Placed(NamedTuple):
    pool: ops.Pool | None
    layers: list[ops.Moe]


class PlacementExercise(Exercise[ops.PlacementRequest]):
    """The calls are applied to the same layers in the smallest pool, and in a larger one."""

    samples = ({"experts": 8, "top_k": 2}, {"experts": 37, "top_k": 3})

    def prepare(self, built: ops.Placement) -> list[_Placed]:
        return [self._place(built(slots)) for slots in self._pool_sizes()]

    def reference(self) -> list[_Placed]:
        return [_Placed(None, self._layers())] * len(self._pool_sizes())

    def step(self, rows: int) -> list[Call]:
        return [self._call(f"{rows} row(s)", rows, lambda layer, x, logits: layer(x, logits))]

    def calls(self) -> Iterator[Call]:
        def with_strays(layer: ops.Moe, x: Tensor, logits: Tensor) -> Tensor:
            ids, shares = layer.route(logits)
            for row, stray in enumerate((-1, self.request.experts, 2**31 - 1)):
                ids[row::4, 0] = stray
            return layer.run(layer.banks, x, ids, shares)

        yield from super().calls()
        for rows in (min(9, self.reach.rows), self.reach.rows):
            yield self._call(f"{rows} row(s) with ids outside the banks", rows, with_strays)

    def edge_calls(self) -> Iterator[Call]:
        yield from self.step(0)
        (call,) = self.step(min(3, self.reach.rows))

        def counted(placed: list[_Placed], x: Tensor, logits: Tensor) -> Tensor:
            pools = [pool for pool, _ in placed if pool is not None]
            before = [pool.traffic() for pool in pools]
            result: Tensor = call.apply(placed, x, logits)
            routed = sum(len(self._route(logits[:, nth])[0].unique()) for nth in _VISITS)
            for pool, old in zip(pools, before, strict=True):
                new = pool.traffic()
                if (uses := new.hits + new.misses - old.hits - old.misses) != routed:
                    raise Finding(f"its traffic has {uses} hits and misses for {routed} experts")
            return result

        yield Call(f"{call.label} whose traffic is counted", call.make_arguments, counted)

    def _call(self, label: str, rows: int, run: Callable[..., Tensor]) -> Call:
        rng, dtype = self.rng, self.request.dtype

        def arguments() -> tuple[Tensor, Tensor]:
            logits = rng.normal(rows, _LAYERS, self.request.experts, dtype=dtype)
            return rng.normal(rows, _HIDDEN, dtype=dtype), logits

        def apply(placed: list[_Placed], x: Tensor, logits: Tensor) -> Tensor:
            """Return the results' bits as integers, which are compared exactly.

            x is cast back, because the reference gets its arguments in float32.
            """
            x = x.to(dtype)
            results = [run(layers[n], x, logits[:, n]) for _, layers in placed for n in _VISITS]
            return torch.cat(results, dim=1).float().view(torch.int32)

        return Call(label, arguments, apply)

    def _pool_sizes(self) -> tuple[int, int]:
        return self.request.experts, 2 * self.request.experts + 1

    def _place(self, pool: ops.Pool) -> _Placed:
        placed = []
        for layer in self._layers():
            placed.append(pool.place(layer))
            # The caller may free these, so the pool must not read them again.
            for bank in layer.banks:
                poison(bank)
        return _Placed(pool, placed)

    def _layers(self) -> list[ops.Moe]:
        """Make the same layers every time. The last one cannot run in waves."""
        rng = Rng(self.rng.where)

        def bank(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
            values = rng.normal(self.request.experts, *shape, dtype=torch.float32, scale=30)
            return values.abs().to(dtype)

        layers = [
            ops.Moe(
                banks=tuple(bank(*form) for form in _FORMS),
                route=self._route,
                run=weigh_digests,
                run_in_waves=weigh_digests,
            )
            for _ in range(_LAYERS)
        ]
        return [*layers[:-1], attrs.evolve(layers[-1], run_in_waves=None)]

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ranked = logits.float().contiguous().sort(dim=1, descending=True, stable=True)
        shares, ids = (part[:, : self.request.top_k].contiguous() for part in ranked)
        return ids.int(), shares


def weigh_digests(
    banks: tuple[Tensor, ...],
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    waves: Iterable[Tensor] | None = None,
) -> Tensor:
    """A capturable stand-in for a MoE kernel, whose result depends on every byte of its experts."""
    digests = torch.zeros_like(ids, dtype=torch.int64)
    for wave in [ids] if waves is None else waves:
        experts = torch.cat([as_bytes(bank) for bank in banks], dim=1)
        factors = torch.arange(1, 2 * experts.shape[1], 2, device=x.device) * 0x9E3779B1 % 2**32
        known = wave.clamp(0, len(experts) - 1)
        digests += (experts * factors).sum(1)[known.long()] * (wave == known)
    columns = (digests[..., None] >> 8 * torch.arange(x.shape[1], device=x.device)) % 256
    return ((columns * shares[..., None]).sum(1) * x / 256).to(x.dtype)
