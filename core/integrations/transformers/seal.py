"""Refusals of what a model can no longer do, before any of it is done."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from core.errors import ArchfitError
from core.integrations.transformers.report import Report

NAME = "archfit"


class Seal(nn.Module):
    """A model's first child, so torch comes here before it touches a weight."""

    def __init__(self, report: Report, dtypes: set[torch.dtype], holds_weights: bool) -> None:
        """`holds_weights` if some exist only in a backend's layout."""
        super().__init__()
        self.report, self._dtypes, self._holds_weights = report, dtypes, holds_weights

    def put_on(self, model: nn.Module) -> None:
        others = dict(model._modules)
        model._modules.clear()
        model._modules.update({NAME: self} | others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype in self._dtypes:
            weight = torch.empty(1, dtype=dtype, device=self.report.selection.device.torch_device)
            if fn(weight) is not weight:
                _refuse("be moved or cast")
        return self

    def _save_to_state_dict(self, *_: Any) -> None:
        if self._holds_weights:
            raise ArchfitError(
                "this model cannot be saved: its experts or its quantized weights exist only in "
                "their backends' layouts; keep the checkpoint that it came from"
            )

    def _load_from_state_dict(self, *_: Any) -> None:
        _refuse("take other weights")

    def __getstate__(self) -> NoReturn:
        _refuse("be copied or pickled")


def _refuse(change: str) -> NoReturn:
    raise ArchfitError(
        f"a model on archfit's backends cannot {change}; do that first, and call apply last"
    )
