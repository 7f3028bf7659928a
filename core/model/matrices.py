"""The weight matrices of projections and experts, in the schemes that a checkpoint gives them."""

import functools
from collections.abc import Callable, Sequence

import attrs

from core.checkpoint.parameters import Matrix, Parameter, Stored
from core.checkpoint.quantization import Scheme
from core.ops.matrix import RECORDS, MatrixRequest

Piece = tuple[str, int, Scheme]
"""A stored projection: its module, its outputs and its scheme."""

_fields = functools.lru_cache(MatrixRequest.fields)  # most layers repeat one


def fuse(request: MatrixRequest, pieces: Sequence[Piece], inputs: int) -> Matrix:
    """The pieces as one matrix, their rows end to end."""
    shape = (sum(outputs for _, outputs, _ in pieces), inputs)
    return _matrix(request, shape, len(pieces), lambda is_stored: pieces)


def bank(
    request: MatrixRequest,
    shape: tuple[int, int, int],
    experts: str,
    parts: Sequence[str],
    scheme: Scheme,
    whole: str,
) -> Matrix:
    """From each expert's `parts` in the module `experts`, or if dense from one tensor `whole`."""
    count, outputs, _ = shape

    def pieces(is_stored: Callable[[str], bool]) -> Sequence[Piece] | Stored:
        if request.format == "dense" and not is_stored(f"{experts}.0.{parts[0]}.weight"):
            return Stored(whole, shape)
        share = outputs // len(parts)
        return [(f"{experts}.{e}.{part}", share, scheme) for e in range(count) for part in parts]

    return _matrix(request, shape, len(parts), pieces)


def _matrix(
    request: MatrixRequest,
    shape: tuple[int, ...],
    fused: int,
    pieces: Callable[[Callable[[str], bool]], Sequence[Piece] | Stored],
) -> Matrix:
    def parameter(name: str) -> Parameter:
        def parts(is_stored: Callable[[str], bool]) -> list[Stored]:
            if isinstance(found := pieces(is_stored), Stored):
                return [found]
            return [scheme.spell(module, n, shape[-1])[name] for module, n, scheme in found]

        field = fields[name]
        if name == "input_scale":  # one for each piece, until the matrix is read
            field = attrs.evolve(field, shape=(*field.shape, fused))
        return Parameter(field, parts, quantized=request.format != "dense")

    fields = _fields(request, *shape)
    return Matrix(RECORDS[request.format], {name: parameter(name) for name in fields})
