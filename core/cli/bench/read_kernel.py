"""A kernel that does little but read."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _sum_rows(sums: tl.tensor, data: tl.tensor, WIDTH: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    tl.store(sums + row, tl.sum(tl.load(data + row * WIDTH + tl.arange(0, WIDTH))))


def sum_rows(data: Tensor) -> Tensor:
    sums = data.new_empty(len(data))
    _sum_rows[(len(data),)](sums, data, data.shape[1])
    return sums
