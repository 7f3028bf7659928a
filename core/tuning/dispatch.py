"""One operation out of a backend's tactics: each call goes to the plan of its bucket."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from core.ops import Gemm
from core.tuning.tactics import Tactic, bucket_of


class GemmDispatcher:
    def __init__(self, specialize: Callable[[Tactic], Any], plan: Callable[[int], Tactic]) -> None:
        self._specialize, self._plan = specialize, plan
        self._by_bucket: dict[int, Gemm] = {}

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        bucket = bucket_of(x.shape[0])
        if (op := self._by_bucket.get(bucket)) is None:
            op = self._by_bucket[bucket] = self._specialize(self._plan(bucket))
        return op(x, residual)
