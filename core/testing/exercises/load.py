"""Loading: every byte arrives, from any offset and in any dtype."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from core import ops
from core.testing.exercises.base import Call, Exercise


class LoadExercise(Exercise[ops.LoadRequest]):
    def step(self, rows: int) -> list[Call]:
        return []

    def calls(self) -> Iterator[Call]:
        dtype = self.request.dtype
        floats = [(stored, dtype) for stored in (torch.float32, torch.bfloat16, torch.float16)]
        packed = [(stored, stored) for stored in (torch.uint8, torch.int32, torch.float8_e4m3fn)]
        yield self._call("one value", 1, floats[:1])
        yield self._call("tensors of every dtype", 1001, floats + packed)
        yield self._call("a tensor larger than most buffers", 9_000_001, floats[:1])
        yield self._call("a slice of columns", 37 * 101, floats + packed, columns=37, pitch=50)
        yield self._call("a slice of long rows", 120_003, floats, columns=40_001, pitch=90_000)

    def _call(
        self,
        label: str,
        count: int,
        kinds: list[tuple[torch.dtype, torch.dtype]],
        columns: int | None = None,
        pitch: int | None = None,
    ) -> Call:
        """`kinds` are pairs of a stored dtype and a wanted one."""
        shape = (count // columns, columns) if columns else (count,)

        def apply(load: ops.Load, values: Tensor) -> Tensor:
            transfers, rows = [], values.cpu().view(shape)
            if pitch:  # the last row has no gap behind it
                gap = pitch - shape[-1]
                rows = F.pad(rows, (0, gap), value=7).view(-1)[:-gap]
            with tempfile.TemporaryDirectory() as folder, contextlib.closing(load):
                path = Path(folder, "weights")
                with path.open("wb") as file:
                    for stored, wanted in kinds:
                        file.write(bytes(3))  # so that no offset is aligned
                        into = values.new_zeros(count + 2, dtype=wanted)
                        view = into[1:-1].view(shape)
                        transfer = ops.Transfer(
                            file=path, offset=file.tell(), dtype=stored, into=view, pitch=pitch
                        )
                        transfers.append((transfer, into))
                        file.write(rows.to(stored).view(torch.uint8).numpy().data)
                halves = [[transfer for transfer, _ in transfers[odd::2]] for odd in (0, 1)]
                for wait in reversed([load.start(half) for half in halves]):
                    wait()
                return torch.cat([into.view(torch.uint8) for _, into in transfers])

        return Call(
            label, lambda: (self.rng.normal(count, dtype=torch.float32, scale=20).abs(),), apply
        )
