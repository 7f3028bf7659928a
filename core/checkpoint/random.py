"""Seeded random weights, to run a config's shape without its checkpoint."""

import torch

from core.checkpoint.parameters import Read


def random_weights(device: torch.device) -> Read:
    generator = torch.Generator(device).manual_seed(0)
    return lambda parameter: parameter.field.random(device, generator)
