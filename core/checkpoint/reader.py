"""Reading parameters onto the device through a load backend, and prefetching the next ones."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from core.checkpoint.drafts import DRAFT_PREFIX, DraftValuesError
from core.checkpoint.header import DTYPES
from core.checkpoint.parameters import Parameter, Stored
from core.checkpoint.tensors import CheckpointTensors, Part
from core.device.allocation import explaining_shortage
from core.errors import ArchfitError, blaming
from core.ops import Load, Transfer
from core.units import MiB

# The chunk that is converted or compared at a time. The work takes a few times as much memory.
_AT_ONCE_BYTES = 32 * MiB


class _PendingRead(NamedTuple):
    stacks: list[Tensor]
    """The parameter itself, or if it needs converting, a stack for each run of similar parts."""

    implied: list[Tensor]
    """A stack for each run of the tensors that are only checked."""

    wait: Callable[[], None]


class Reader:
    """A `Read` from a checkpoint. It prefetches up to `ahead_bytes` of `upcoming` parameters."""

    def __init__(
        self,
        tensors: CheckpointTensors,
        load: Load,
        device: torch.device,
        upcoming: Iterable[Parameter] = (),
        ahead_bytes: int = 0,
    ) -> None:
        self._tensors, self._load, self._device = tensors, load, device
        self._upcoming, self._ahead_bytes = deque(upcoming), ahead_bytes
        self._begun: set[Parameter] = set()
        self._ahead: dict[Parameter, _PendingRead] = {}

    def __call__(self, parameter: Parameter) -> Tensor:
        is_ahead = parameter in self._ahead
        stacks, implied, wait = self._ahead.pop(parameter) if is_ahead else self._begin(parameter)
        self._read_ahead()
        wait()
        parts = self._tensors.locate(parameter)
        with _blaming_draft_head(parts):
            for run, stack in zip(_runs(self._tensors.implied_by(parameter)), implied, strict=True):
                _require_rule(parameter, run, stack)
            tensor = self._convert(parameter, parts, stacks) if _is_converted(parts) else stacks[0]
            if parameter.quantized or _may_overflow(parts, tensor.dtype):
                _require_finite(tensor, parts)
        if tied_copy := self._tensors.tied_copy_of(parameter):
            self._require_equal(tensor, tied_copy)
        del stacks  # A converted tensor's stored form makes room for its rearranged one.
        return parameter.rearrange(tensor) if parameter.rearrange else tensor

    def close(self) -> None:
        self._load.close()
        self._ahead.clear()

    def _read_ahead(self) -> None:
        room = self._ahead_bytes - sum(parameter.nbytes for parameter in self._ahead)
        while self._upcoming:
            if (parameter := self._upcoming[0]) not in self._begun:
                if (room := room - parameter.nbytes) < 0:
                    return
                self._ahead[parameter] = self._begin(parameter)
            self._upcoming.popleft()

    def _begin(self, parameter: Parameter) -> _PendingRead:
        self._begun.add(parameter)
        parts = self._tensors.locate(parameter)
        if not parts and parameter.default is not None:
            tensor = self._empty(parameter.field.shape, parameter.field.dtype)
            return _PendingRead([tensor.fill_(parameter.default)], [], lambda: None)
        if _is_converted(parts):
            runs = _runs(parts)
            stacks = list(map(self._stack, runs))
        else:
            runs, stacks = [parts], [self._empty(parameter.field.shape, parameter.field.dtype)]
        checked = _runs(self._tensors.implied_by(parameter))
        implied = list(map(self._stack, checked))
        transfers = itertools.chain.from_iterable(map(_transfers, runs + checked, stacks + implied))
        return _PendingRead(stacks, implied, self._load.start(list(transfers)))

    def _stack(self, run: list[Part]) -> Tensor:
        return self._empty((len(run), *run[0].stored.shape), DTYPES[run[0].entry.dtype])

    def _convert(self, parameter: Parameter, parts: list[Part], stacks: list[Tensor]) -> Tensor:
        tensor = self._empty(parameter.field.shape, parameter.field.dtype)
        rest = tensor.view(-1)
        for run, stack in zip(_runs(parts), stacks, strict=True):
            stored = run[0].stored
            _require_rule(parameter, run, stack)
            for some in stack.split(max(1, _AT_ONCE_BYTES // stack[0].nbytes)):
                with blaming(f"converting {stored.name}"), explaining_shortage(self._device):
                    values = stored.convert(some) if stored.convert else some
                    fits = values.numel() <= rest.numel() and _has_rows(values, parameter)
                if not fits:
                    raise _misconverted(stored, parameter)
                view, rest = rest.tensor_split([values.numel()])
                view.view(values.shape).copy_(values)
        if rest.numel():
            raise _misconverted(parts[0].stored, parameter)
        return tensor

    def _require_equal(self, embedding: Tensor, tied_copy: Part) -> None:
        head, offset = tied_copy.entry, tied_copy.offset
        dtype = DTYPES[head.dtype]
        for ours in embedding.view(-1).split(_AT_ONCE_BYTES // embedding.itemsize):
            theirs = torch.empty_like(ours)
            self._load.start([Transfer(file=head.file, offset=offset, dtype=dtype, into=theirs)])()
            if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
                raise ArchfitError(
                    f"{head.file}: tie_word_embeddings is set, but {head.key} differs from the "
                    "embedding; to use that head, set it to false in config.json"
                )
            offset += len(ours) * dtype.itemsize

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


@contextlib.contextmanager
def _blaming_draft_head(parts: list[Part]) -> Iterator[None]:
    """If the parts are the draft head's, make an error say that the model can run without it."""
    try:
        yield
    except ArchfitError as error:
        if not any(stored.name.startswith(DRAFT_PREFIX) for stored, _ in parts):
            raise
        remedy = 'That is in the draft head, which speculation="ngram" and "off" do not read'
        raise DraftValuesError(f"{error}. {remedy}") from error


def _is_converted(parts: list[Part]) -> bool:
    return any(stored.is_staged for stored, _ in parts)


def _has_rows(values: Tensor, parameter: Parameter) -> bool:
    """Whether the last axes make one row of the record, which a transposed layout's do not."""
    return parameter.row_values in itertools.accumulate(values.shape[:0:-1], mul, initial=1)


def _misconverted(stored: Stored, parameter: Parameter) -> ArchfitError:
    return ArchfitError(
        f"the quantization reader does not convert {stored.name} to the layout of its format, "
        f"where it is a part of {list(parameter.field.shape)}"
    )


def _runs(parts: list[Part]) -> list[list[Part]]:
    """Group neighbouring parts that can be converted together, such as a bank's hundreds."""

    def kind(part: Part) -> object:
        return part.stored.convert, part.stored.rule, part.stored.shape, part.entry.dtype

    return [list(run) for _, run in itertools.groupby(parts, kind)]


def _transfers(parts: list[Part], tensor: Tensor) -> Iterator[Transfer]:
    views = tensor.view(-1).split([stored.count for stored, _ in parts])
    for part, view in zip(parts, views, strict=True):
        stored, entry = part
        dtype, pitch = DTYPES[entry.dtype], None
        if stored.row_bytes:
            dtype, pitch = torch.uint8, stored.whole_shape[-1] * dtype.itemsize
            view = view.view(-1, stored.row_bytes)
        elif stored.region and stored.region.run < stored.count:
            view, pitch = view.view(-1, stored.region.run), stored.region.pitch
        yield Transfer(file=entry.file, offset=part.offset, dtype=dtype, into=view, pitch=pitch)


def _require_rule(parameter: Parameter, run: list[Part], stack: Tensor) -> None:
    if (rule := run[0].stored.rule) is None:
        return
    with blaming(f"checking {run[0].stored.name}"), explaining_shortage(stack.device):
        verdicts = rule.holds(stack).reshape(len(run), -1).all(1).tolist()
    if not all(verdicts):
        entry = run[verdicts.index(False)].entry
        raise parameter.contradiction(f"{entry.file}: {entry.key} {rule.problem}")


def _may_overflow(parts: list[Part], dtype: torch.dtype) -> bool:
    return dtype == torch.float16 and any(entry.dtype != "F16" for _, entry in parts)


def _require_finite(tensor: Tensor, parts: list[Part]) -> None:
    """Refuse a NaN or an infinity, and name the part that holds it.

    The whole tensor is checked first, as each check waits for the device and a bank has many parts.
    """
    if _is_finite(tensor):
        return
    views = tensor.view(-1).split([_count_as_read(part) for part in parts])
    _, entry = next(part for part, view in zip(parts, views, strict=True) if not _is_finite(view))
    beyond = ", or a value beyond float16's range" if _may_overflow(parts, tensor.dtype) else ""
    raise ArchfitError(f"{entry.file}: {entry.key} holds a NaN or an infinity{beyond}")


def _count_as_read(part: Part) -> int:
    stored, entry = part
    if stored.convert is None:
        return stored.count
    blank = torch.empty((1, *stored.shape), dtype=DTYPES[entry.dtype], device="meta")
    return math.prod(stored.convert(blank).shape)


def _is_finite(tensor: Tensor) -> bool:
    """It uses reductions where it can, since they take no memory."""
    if tensor.dtype == torch.float8_e4m3fn:  # its NaNs, 0x7F and 0xFF, are the largest bytes
        signed, unsigned = tensor.view(torch.int8).amax(), tensor.view(torch.uint8).amax()
        return bool((signed < 0x7F) & (unsigned < 0xFF))
    if tensor.is_floating_point() and tensor.itemsize == 1:  # torch cannot reduce 8-bit floats.
        pieces = tensor.view(-1).split(_AT_ONCE_BYTES // 4)
        return all(piece.float().isfinite().all() for piece in pieces)
    return not tensor.is_floating_point() or bool(torch.stack(tensor.aminmax()).isfinite().all())
