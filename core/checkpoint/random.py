"""Seeded random weights, to run a config's shape without its checkpoint."""

import torch
from torch import Tensor

from core.checkpoint.parameters import Parameter, Read


def random_weights(device: torch.device) -> Read:
    generator = torch.Generator(device).manual_seed(0)

    def read(parameter: Parameter) -> Tensor:
        tensor = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        # A matrix keeps its input's scale, so activations neither vanish nor overflow.
        spread = parameter.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.5
        return tensor.normal_(std=spread, generator=generator)

    return read
