"""Rotary frequencies from a config, in either of transformers' spellings."""

import math

import torch

from core.checkpoint.config import Config


def rotary_frequencies(config: Config, head_dim: int, default_share: float) -> tuple[float, ...]:
    """Radians per position for each rotated pair of a head, in float32 as models were trained."""
    rope = config.section(config.spelling("rope_scaling", "rope_parameters"))
    if "rope_parameters" in config and config.section("rope_parameters").values != rope.values:
        raise config.refusal("rope_scaling and rope_parameters disagree; keep one of them")

    def setting(key: str, default: float) -> float:
        return rope.number(key, config.number(key, default))

    share = setting("partial_rotary_factor", default_share)
    if default_share == 1 != share:  # transformers would ignore it
        raise config.refusal(f"partial_rotary_factor {share} is not supported in this family")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise config.refusal(f"cannot rotate {dim} of a head's {head_dim} values")
    exponents = torch.arange(0, dim, 2, dtype=torch.float32, device="cpu") / dim
    frequencies = 1 / setting("rope_theta", 10000.0) ** exponents

    match rope.text(rope.spelling("rope_type", "type"), "default"):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Pairs that turn often within the trained length stay, slow ones are stretched
            # by the factor, and those between are blended.
            slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            if fast <= slow:
                raise rope.refusal("high_freq_factor must be above low_freq_factor")
            turns = frequencies * rope.count("original_max_position_embeddings") / math.tau
            kept = ((turns - slow) / (fast - slow)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / rope.number("factor"), frequencies, kept)
        case other:
            raise rope.refusal(
                f"the rope type {other!r} is not supported; default, linear and llama3 are"
            )
    return tuple(frequencies.tolist())
