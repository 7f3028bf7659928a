"""What all blocks are built from, for one checkpoint and one rank: projections and vectors."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Self

import attrs
import torch

from core.checkpoint.config import Config
from core.checkpoint.parameters import Extent, Parameter, Stored, size_of
from core.checkpoint.quantization.scheme import Quantization
from core.errors import ArchfitError
from core.models.family import Decoder
from core.models.layers import Linear, Projections, Weights
from core.models.matrices import Piece, fuse, fusion_key
from core.models.shard import Shard, end_to_end, require_clean_cuts
from core.ops import GemmRequest

SMALL = (-0.02, 0.02)
"""The range of random biases. Larger ones would send every token to the same experts."""


@attrs.frozen
class Outputs:
    """What a rank takes of a stored projection, which may hold the rows of several results."""

    slices: Sequence[Extent]
    widths: Sequence[int]
    """The width of each result."""

    order: Sequence[int] = ()
    """If the results' rows are interleaved: the row of the slices that belongs at each place."""

    @classmethod
    def of(cls, *results: Extent) -> Self:
        """A projection that stores those results end to end."""
        return cls(end_to_end(*results), [size_of(result) for result in results])


Parts = Mapping[str, Extent | Outputs]
"""Projections by name, each with the outputs that this rank holds."""


@attrs.frozen(kw_only=True)
class Builder:
    config: Config
    decoder: Decoder
    quantization: Quantization
    dtype: torch.dtype
    kv_fp8: bool
    max_context: int
    max_rows: int
    shard: Shard
    draft_rows: int = 0

    def projections(
        self,
        module: str,
        parts: Parts,
        inputs: Extent | None = None,
        norm: str | None = None,
        only_if_listed: bool = False,
        **fusion: Any,
    ) -> Projections:
        """The `parts` of `module` that share an input, fused wherever their schemes allow.

        `norm` names the weight of a norm that comes before them.
        """
        prefix = f"{module}." if module else ""
        taken = {
            prefix + part: outputs if isinstance(outputs, Outputs) else Outputs.of(outputs)
            for part, outputs in parts.items()
        }
        pieces = [
            (name, each, self.quantization.scheme_of(name, only_if_listed))
            for name, outputs in taken.items()
            for each in outputs.slices
        ]
        runs = [list(run) for _, run in groupby(pieces, key=fusion_key)]
        if len(runs) > 1:
            fusion.pop("swiglu", None)
        inputs = inputs or self.decoder.hidden
        return tuple(self._linear(prefix, run, taken, inputs, norm, fusion) for run in runs)

    def output(
        self, module: str, part: str, inputs: Extent, bias: bool = False, scale: float = 1.0
    ) -> Linear:
        """The projection that adds a block's result to the residual stream."""
        parts, alpha = {part: self.decoder.hidden}, scale * self.decoder.residual_scale
        return self.projections(module, parts, inputs, bias=bias, residual=True, alpha=alpha)[0]

    def vector(self, name: str, size: Extent, dtype: torch.dtype | None = None) -> Parameter:
        return Parameter.stored_as(dtype or self.dtype, Stored.rows(name, size))

    @property
    def common(self) -> dict[str, Any]:
        """The fields that every request has."""
        return {"dtype": self.dtype, "max_rows": self.max_rows}

    @contextlib.contextmanager
    def blaming(self, layer: str) -> Iterator[None]:
        try:
            yield
        except ArchfitError as error:
            raise self.config.refusal(f"{layer}: {error}") from error

    def _linear(
        self,
        prefix: str,
        pieces: list[Piece],
        taken: Mapping[str, Outputs],
        inputs: Extent,
        norm: str | None,
        fusion: dict[str, Any],
    ) -> Linear:
        for module, outputs, scheme in pieces:
            require_clean_cuts(module, scheme, outputs, inputs)
        modules = {module: taken[module] for module, _, _ in pieces}
        widths = tuple(width for outputs in modules.values() for width in outputs.widths)
        name = prefix + "+".join(module.removeprefix(prefix) for module in modules)
        with self.blaming(name):
            request = GemmRequest(
                in_features=size_of(inputs),
                out_features=sum(widths),
                norm=self.decoder.norm if norm else None,
                **self.common | scheme.keywords_for(inputs) | fusion,
            )

        def list_weights() -> Weights:
            weight = fuse(request, pieces, inputs)
            if any(outputs.order for outputs in modules.values()):
                weight = weight.reordered(_joined_order([*modules.values()]), axis=0)
            weights: Weights = {"weight": weight}
            if request.bias:
                biases = (Stored.rows(f"{module}.bias", outputs) for module, outputs, _ in pieces)
                weights["bias"] = Parameter.stored_as(self.dtype, *biases, typical=SMALL)
            if norm:
                weights["norm"] = self.vector(norm, request.in_features)
            return weights

        return Linear(name, request, list_weights, widths)


def _joined_order(fused: Sequence[Outputs]) -> list[int]:
    order: list[int] = []
    for outputs in fused:
        first = len(order)
        order += [first + row for row in outputs.order or range(sum(outputs.widths))]
    return order
