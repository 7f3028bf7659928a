"""The model families, as their differences from Llama."""

import enum

import attrs

from core.checkpoint.config import Config


class Window(enum.Enum):
    """When `sliding_window` applies to layers that `layer_types` does not give one."""

    IF_GIVEN = enum.auto()
    BY_DEFAULT = enum.auto()
    IF_ENABLED = enum.auto()
    UPPER_LAYERS_IF_ENABLED = enum.auto()


@attrs.frozen(kw_only=True)
class Family:
    """Numbers here are the defaults of keys that a config may leave out."""

    qkv_bias: bool = False
    qk_norm: bool = False
    gated_attention: bool = False
    norm_offset: float = 0.0
    hybrid: bool = False
    """Most layers are Gated DeltaNet."""

    window: Window = Window.IF_GIVEN
    moe: bool = False
    renormalize: bool = True
    shared_expert: bool = False
    granite: bool = False
    """Has Granite's four multipliers, and its names for the experts."""

    kv_heads: int | None = None
    head_dim: int | None = None
    rotary_share: float = 1.0


_QWEN3_5 = Family(
    qk_norm=True,
    gated_attention=True,
    norm_offset=1.0,
    hybrid=True,
    kv_heads=4,
    head_dim=256,
    rotary_share=0.25,
)
FAMILIES = {
    "llama": Family(),
    "mistral": Family(window=Window.BY_DEFAULT, kv_heads=8),
    "qwen2": Family(qkv_bias=True, window=Window.UPPER_LAYERS_IF_ENABLED, kv_heads=32),
    "qwen3": Family(qk_norm=True, window=Window.UPPER_LAYERS_IF_ENABLED, kv_heads=32, head_dim=128),
    "qwen3_moe": Family(
        qk_norm=True, window=Window.IF_ENABLED, moe=True, renormalize=False, kv_heads=4
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": attrs.evolve(_QWEN3_5, moe=True, shared_expert=True, kv_heads=2),
    "granitemoe": Family(moe=True, granite=True),
}


def family_of(config: Config) -> Family:
    name = config.text("model_type")
    family = FAMILIES.get(name.removesuffix("_text"))
    if family is None:
        known = ", ".join(FAMILIES)
        raise config.refusal(f"the model family {name!r} is not supported; these are: {known}")
    return family
