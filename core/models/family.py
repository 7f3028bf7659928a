"""A model family: a function from a config to a decoder, which is layers of blocks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
from attrs import validators

from core.checkpoint.config import Config
from core.errors import blaming
from core.models.blocks import Attention, Block, Mlp, Moe, flattened, width
from core.models.limits import MAX_LAYERS, MAX_VOCABULARY
from core.ops import Norm
from core.syntax import ToolSyntax

FULL, SLIDING = "full_attention", "sliding_attention"


def _tuples(layers: Iterable[Iterable[Block]]) -> tuple[tuple[Block, ...], ...]:
    return tuple(map(tuple, layers))


@attrs.frozen(kw_only=True)
class Decoder:
    """`embed_tokens`, then the blocks of each of `layers.N`, then `norm` and `lm_head`."""

    hidden: int
    vocabulary: int
    layers: tuple[tuple[Block, ...], ...] = attrs.field(converter=_tuples)
    norm: Norm
    """The settings of all its RMS norms."""

    tied: bool = False
    """Whether the head's weight is the embedding."""

    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False
    """Whether that factor is first rounded to the model's dtype, as it was in training."""

    residual_scale: float = 1.0
    """What each block's result is multiplied by, before it is added to the residual stream."""

    logit_scale: float = 1.0
    logit_cap: float | None = None
    """The logits finally become logit_cap * tanh(logits / logit_cap)."""

    max_context: int | None = None
    """The model's limit, where that does not follow from the config's usual keys."""

    overflows_float16: bool = False
    """Whether its activations can pass 65,504. It is then refused in float16."""

    draft_layer: tuple[Attention, Mlp | Moe] | None = None
    """The blocks of `mtp.layers.0`, if it has a head for multi-token prediction as Qwen3.5 does."""

    def __attrs_post_init__(self) -> None:
        if not self.blocks or not all(isinstance(block, Block) for block in self.blocks):
            raise TypeError("a decoder's layers must hold blocks of core.models")
        match self.draft_layer:
            case None | (Attention(window=None), Mlp() | Moe()):
                return
        raise TypeError("a draft_layer is an Attention without a window, and an Mlp or a Moe")

    @property
    def blocks(self) -> list[Block]:
        """All of them, those within others included."""
        return [block for layer in self.layers for block in flattened(layer)]

    @classmethod
    def read(
        cls,
        config: Config,
        layers: Iterable[Iterable[Block]],
        *,
        norm_offset: float = 0.0,
        usual_eps: float = 1e-6,
        **fields: Any,
    ) -> Self:
        """Takes the other fields from transformers' usual keys, unless they are given."""
        usual: dict[str, Any] = {
            "hidden": width(config, "hidden_size"),
            "vocabulary": config.count("vocab_size", most=MAX_VOCABULARY),
            "norm": Norm(config.number("rms_norm_eps", usual_eps), norm_offset),
            "tied": config.flag("tie_word_embeddings", False),
        }
        return cls(layers=layers, **usual | fields)


@attrs.frozen(kw_only=True)
class Family:
    """What the hook `model_families` returns."""

    name: str = attrs.field(validator=validators.instance_of(str))
    """The `model_type` of its configs."""

    describe: Callable[[Config], Decoder]
    tool_syntaxes: tuple[ToolSyntax, ...] = attrs.field(
        default=(),
        converter=tuple[ToolSyntax, ...],
        validator=validators.deep_iterable(validators.instance_of(ToolSyntax)),
    )
    """They are tried on a checkpoint's chat template before the built-in ones."""


def family_of(config: Config, families: Mapping[str, Family]) -> Family:
    name = config.text("model_type")
    family = families.get(name) or families.get(name.removesuffix("_text"))
    if family is None:
        known = ", ".join(families)
        raise config.refusal(f"the model family {name!r} is not supported; these are: {known}")
    return family


def read_decoder(config: Config, families: Mapping[str, Family]) -> Decoder:
    family = family_of(config, families)
    with blaming(f"the model family {family.name}"):
        if not isinstance(decoder := family.describe(config), Decoder):
            raise TypeError(f"it gave {decoder!r}, not a Decoder")
    return decoder


def layer_types(
    config: Config,
    known: Sequence[str] = (FULL, SLIDING),
    usual: Callable[[int], str] | None = None,
) -> list[str]:
    """Each layer's type, which must be a `known` one.

    If the config lists none, `usual` gives it from the layer's index, or else it is the first.
    """
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    types = config.items("layer_types", str) or [
        usual(index) if usual else known[0] for index in range(count)
    ]
    if unknown := set(types) - set(known):
        raise config.refusal(f"the layer type {min(unknown)!r} is not supported in this family")
    if len(types) != count:
        raise config.refusal(f"layer_types lists {len(types)} of {count} layers")
    return types


def sliding_windows(
    config: Config, slides: Callable[[int], bool], types_decide: bool = True
) -> list[int | None]:
    """Return each layer's window, or None. `slides` says by a layer's index whether it has one.

    With `types_decide`, the config's `layer_types` override `slides`. Without it, a config where
    the two disagree gets no windows, and is refused for contexts longer than the window. As in
    transformers, a missing `sliding_window` is 4096, and a null one means no window.
    """
    types = layer_types(config, usual=lambda index: SLIDING if slides(index) else FULL)
    sliding = [kind == SLIDING for kind in types]
    if not types_decide and sliding != list(map(slides, range(len(types)))):
        return [None] * len(types)
    config.consulted.add("sliding_window")
    if not any(sliding) or config.is_null("sliding_window"):
        return [None] * len(types)
    window = config.count("sliding_window", 4096)
    return [window if has_window else None for has_window in sliding]
