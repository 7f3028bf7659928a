"""Loading: every byte arrives, from any offset and in any dtype."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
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

    def _call(self, label: str, count: int, kinds: list[tuple[torch.dtype, torch.dtype]]) -> Call:
        """`kinds` are pairs of a stored dtype and a wanted one."""

        def apply(load: ops.Load, values: Tensor) -> Tensor:
            transfers = []
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "weights")
                with path.open("wb") as file:
                    for stored, wanted in kinds:
                        file.write(bytes(3))  # so that no offset is aligned
                        into = values.new_zeros(count + 2, dtype=wanted)
                        transfer = ops.Transfer(
                            file=path, offset=file.tell(), dtype=stored, into=into[1:-1]
                        )
                        transfers.append((transfer, into))
                        file.write(values.cpu().to(stored).view(torch.uint8).numpy().data)
                load([transfer for transfer, _ in transfers])
                return torch.cat([into.view(torch.uint8) for _, into in transfers])

        return Call(
            label, lambda: (self.draw.normal(count, dtype=torch.float32, scale=20).abs(),), apply
        )
