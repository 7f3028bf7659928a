"""Building a draft head, under the names that Qwen3.5 gives its tensors."""

import attrs

from core.checkpoint.parameters import Slice
from core.checkpoint.quantization.scheme import Quantization
from core.models import blocks, feed_forward, mixers
from core.models.builder import Builder
from core.models.layers import DraftHead, Linear
from core.models.speculation import Speculation
from core.ops import GemmRequest

_LAYER = "mtp.layers.0"
_GROUP_SIZES = (128, 64, 32)


@attrs.frozen(kw_only=True)
class Drafting:
    """What a model needs in order to speculate, besides its description."""

    speculation: Speculation
    quantization: Quantization | None = None
    """How the draft head is stored. It is None for any other drafter."""

    copies_head: bool = True
    """Whether the draft head gets a 4-bit copy of the model's head, if one can be made."""


def draft_head(builder: Builder, output: GemmRequest | None) -> DraftHead:
    decoder = builder.decoder
    assert decoder.draft_layer
    mixer, mlp = decoder.draft_layer

    def names(block: blocks.Attention | blocks.Mlp | blocks.Moe) -> tuple[str, str]:
        return f"{_LAYER}.{block.module}".rstrip("."), f"{_LAYER}.{block.norm}.weight"

    def half(index: int, source: str, residual: bool) -> Linear:
        inputs = Slice(index * decoder.hidden, decoder.hidden, 2 * decoder.hidden)
        norm = f"mtp.pre_fc_norm_{source}.weight"
        (fc,) = builder.projections("mtp", {"fc": decoder.hidden}, inputs, norm, residual=residual)
        return attrs.evolve(fc, name=f"{fc.name} ({source})")

    attention = mixers.attention(builder, *names(mixer), mixer)
    return DraftHead(
        norm=decoder.norm,
        final_gain=builder.vector("norm.weight", decoder.hidden),
        from_embedding=half(0, "embedding", residual=False),
        from_hidden=half(1, "hidden", residual=True),
        attention=attention,
        feed_forward=(
            feed_forward.moe(builder, *names(mlp), mlp)
            if isinstance(mlp, blocks.Moe)
            else feed_forward.mlp(builder, *names(mlp), mlp)
        ),
        gain=builder.vector("mtp.norm.weight", decoder.hidden),
        append=attrs.evolve(attention.mix.request, window=1),
        output=output,
    )


def int4_copy(head: GemmRequest, max_rows: int) -> GemmRequest | None:
    """The request for a 4-bit copy of a head, if that is dense and its rows are whole groups."""
    group = next((size for size in _GROUP_SIZES if head.in_features % size == 0), None)
    if head.format != "dense" or group is None:
        return None
    return attrs.evolve(
        head.plain(), format="int4", group_size=group, zero_points=True, max_rows=max_rows
    )
