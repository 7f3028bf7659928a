"""The model families, as their differences from Llama."""

import attrs

from core.checkpoint.config import Config


@attrs.frozen(kw_only=True)
class Family:
    """Numbers here are the defaults of keys that a config may leave out."""

    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    norm_offset: float = 0.0
    hybrid: bool = False
    """Most layers are Gated DeltaNet."""

    always_windowed: bool = False
    """`sliding_window` applies without `use_sliding_window`."""

    moe: bool = False
    renormalize: bool = True
    shared_expert: bool = False
    granite: bool = False
    """Has Granite's four multipliers, and its names for the experts."""

    head_dim: int | None = None
    rotary_share: float = 1.0


_QWEN3_5 = Family(
    qk_norm=True,
    gated_attention=True,
    norm_offset=1.0,
    hybrid=True,
    head_dim=256,
    rotary_share=0.25,
)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(always_windowed=True),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True, head_dim=128),
    "qwen3_moe": Family(qk_norm=True, moe=True, renormalize=False),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": attrs.evolve(_QWEN3_5, moe=True, shared_expert=True),
    "granitemoe": Family(moe=True, granite=True),
}


def family_of(config: Config) -> Family:
    name = config.text("model_type")
    family = FAMILIES.get(name.removesuffix("_text"))
    if family is None:
        known = ", ".join(FAMILIES)
        raise config.refusal(f"the model family {name!r} is not supported; these are: {known}")
    return family
