"""Refusing to move a model or to load into it, before any of it has been changed."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from core.integrations.transformers.replaced import refuse
from core.integrations.transformers.report import Report

NAME = "archfit"


class Seal(nn.Module):
    """A model's first child module, so that torch visits it before it touches any weight."""

    def __init__(self, report: Report, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.report, self._dtypes = report, dtypes

    def put_on(self, model: nn.Module) -> None:
        """Seal the model, and the models within it, such as its backbone."""
        for each in [module for module in model.modules() if isinstance(module, PreTrainedModel)]:
            others = dict(each._modules)
            each._modules.clear()
            each._modules.update({NAME: self} | others)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype in self._dtypes:
            weight = torch.empty(1, dtype=dtype, device=self.report.selection.device.torch_device)
            if fn(weight) is not weight:
                refuse("be moved or cast")
        return self

    def _load_from_state_dict(self, *_: Any) -> NoReturn:
        refuse("take other weights")

    def __getstate__(self) -> NoReturn:
        refuse("be copied or pickled")
