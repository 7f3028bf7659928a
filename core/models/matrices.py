"""The weight matrices of projections and experts, in the schemes that a checkpoint gives them."""

import math
from collections.abc import Callable, Sequence

import attrs

from core.checkpoint.parameters import Extent, Matrix, Parameter, Stored, size_of, whole_of
from core.checkpoint.quantization.scheme import Scheme
from core.errors import ArchfitError, blaming
from core.ops.matrix import MatrixRequest

Piece = tuple[str, Extent, Scheme]
"""A stored projection: its module, its outputs and its scheme."""


def fuse(request: MatrixRequest, pieces: Sequence[Piece], inputs: Extent) -> Matrix:
    """Concatenate the pieces' rows into one matrix."""
    shape = (sum(size_of(outputs) for _, outputs, _ in pieces), size_of(inputs))
    return _matrix(request, shape, inputs, len(pieces), pieces[0], lambda is_stored: pieces)


def bank(
    request: MatrixRequest,
    shape: tuple[int, int, int],
    experts: str,
    parts: Sequence[str],
    scheme: Scheme,
    whole: str,
    extents: tuple[Extent, Extent] | None = None,
) -> Matrix:
    """Make a bank from each expert's `parts` in the module `experts`.

    Dense experts may instead be stored together, as the one tensor `whole`. `extents` are the
    outputs and inputs that are taken of each part, by default all of them.
    """
    count = shape[0]
    outputs, inputs = extents or (shape[1] // len(parts), shape[2])

    def pieces(is_stored: Callable[[str], bool]) -> Sequence[Piece] | Stored:
        if request.format == "dense" and not is_stored(f"{experts}.0.{parts[0]}.weight"):
            stored = (count, len(parts) * whole_of(outputs), whole_of(inputs))
            if stored[2] != shape[2]:
                return Stored(whole, shape).within(stored, inputs)
            return Stored(whole, shape).within(stored, outputs, sections=len(parts))
        return [(f"{experts}.{e}.{part}", outputs, scheme) for e in range(count) for part in parts]

    first = (f"{experts}.0.{parts[0]}", outputs, scheme)
    return _matrix(request, shape, inputs, len(parts), first, pieces)


def _matrix(
    request: MatrixRequest,
    shape: tuple[int, ...],
    inputs: Extent,
    fused: int,
    first: Piece,
    pieces: Callable[[Callable[[str], bool]], Sequence[Piece] | Stored],
) -> Matrix:
    def parameter(name: str) -> Parameter:
        def parts(is_stored: Callable[[str], bool]) -> list[Stored]:
            if isinstance(found := pieces(is_stored), Stored):
                return [found]
            return [scheme.stored(name, module, n, inputs) for module, n, scheme in found]

        field = fields[name]
        if field.merge:  # each fused projection has its own value, until the matrix is read
            field = attrs.evolve(field, shape=(*field.shape, fused))
        is_converted = _checked(request, first, inputs, name).convert is not None
        row_values = math.prod(fields[name].shape[len(shape) - 1 :])
        return Parameter(field, parts, request.format != "dense", is_converted, row_values)

    fields = request.fields(*shape)
    return Matrix(request.record, {name: parameter(name) for name in fields})


def _checked(request: MatrixRequest, piece: Piece, inputs: Extent, tensor: str) -> Stored:
    """Locate one tensor of the piece. Unless it is converted, it must have the record's shape."""
    module, outputs, scheme = piece
    with blaming(f"the quantization reader's spelling of {module}"):
        stored = scheme.stored(tensor, module, outputs, inputs)
    wanted = request.fields(size_of(outputs), size_of(inputs))[tensor].shape
    is_copied = not stored.convert and not stored.row_bytes
    if is_copied and [n for n in stored.shape if n != 1] != [n for n in wanted if n != 1]:
        raise ArchfitError(
            f"the quantization reader gives {stored.name} the shape {list(stored.shape)} and no "
            f"conversion, but {tensor} of the format {request.format} has {list(wanted)}"
        )
    return stored
