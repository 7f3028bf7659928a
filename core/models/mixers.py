"""Building the blocks that mix tokens: attention and the recurrences."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise

import attrs
import torch

from core.checkpoint.parameters import Extent, Parameter, Stored, size_of
from core.checkpoint.quantization.kv_cache import kv_scales
from core.models import blocks
from core.models.builder import Builder, Outputs, Parts
from core.models.layers import AttentionBlock, Layer, RecurrenceBlock, Weights
from core.models.shard import end_to_end
from core.ops import AttentionRequest, Norm, RecurrenceRequest

PAGE_SIZE = 16


def attention(builder: Builder, name: str, norm: str, block: blocks.Attention) -> AttentionBlock:
    dim, (q, k, v, out) = block.head_dim, block.projections
    whole = _attention_request(builder, block)
    heads = partial(builder.shard.split, name, whole.heads, "heads")
    kv_heads = partial(builder.shard.split_or_replicate, name, whole.kv_heads, "KV heads")
    request = attrs.evolve(whole, heads=size_of(heads()), kv_heads=size_of(kv_heads()))
    results = {q: heads(dim * (1 + block.gated)), k: kv_heads(dim)}
    if not block.values_from_keys:
        results[v] = kv_heads(dim)
    parts: Parts = {block.fused: Outputs.of(*results.values())} if block.fused else results

    def list_weights() -> Weights:
        gains = ("q_norm", "k_norm") if block.qk_norm else ()
        weights: Weights = {g: builder.vector(f"{name}.{g}.weight", dim) for g in gains}
        if block.sinks:
            weights["sinks"] = builder.vector(f"{name}.sinks", heads(), torch.float32)
        if builder.kv_fp8:
            scheme, origin = builder.quantization.kv_cache, builder.config.origin
            holders = (block.fused or k, block.fused or v)
            weights |= kv_scales(scheme, name, holders, block.kv_heads, origin)
        return weights

    return AttentionBlock(
        project=builder.projections(name, parts, norm=norm, bias=block.qkv_bias),
        mix=Layer(name, request, list_weights),
        out=builder.output(name, out, heads(dim), bias=block.out_bias),
        rope=block.rope,
    )


def _attention_request(builder: Builder, block: blocks.Attention) -> AttentionRequest:
    """The request for all heads. It leaves out what has no effect within the context."""
    context, norm = builder.max_context, builder.decoder.norm
    scale = block.head_dim**-0.5 if block.scale is None else block.scale
    rotary_dim = block.rope.dim if block.rope else 0
    rotary_scale = block.rope.attention_factor if block.rope else 1.0
    if rotary_dim == block.head_dim:
        # All of q and k is scaled, which any backend can do to the scores.
        scale, rotary_scale = scale * rotary_scale**2, 1.0
    grows = block.query_growth != 0 and block.query_period < context
    with builder.blaming(block.module):
        request = AttentionRequest(
            heads=block.heads,
            kv_heads=block.kv_heads,
            head_dim=block.head_dim,
            scale=scale,
            qk_norm=norm if block.qk_norm else None,
            v_norm=Norm(norm.eps) if block.v_norm else None,
            rotary_dim=rotary_dim,
            rotary_scale=rotary_scale,
            query_growth=block.query_growth if grows else 0.0,
            query_period=block.query_period if grows else 1,
            gated=block.gated,
            sinks=block.sinks,
            window=block.window if block.window and block.window < context else None,
            page_size=PAGE_SIZE,
            max_context=context,
            draft_rows=builder.draft_rows,
            **builder.common,
        )
    return request.with_fp8_kv() if builder.kv_fp8 else request


def gated_delta_net(
    builder: Builder, name: str, norm: str, block: blocks.GatedDeltaNet
) -> RecurrenceBlock:
    with builder.blaming(block.module):
        whole = RecurrenceRequest(
            key_heads=block.key_heads,
            value_heads=block.value_heads,
            key_dim=block.key_dim,
            value_dim=block.value_dim,
            conv_width=block.conv_width,
            eps=builder.decoder.norm.eps,
            draft_rows=builder.draft_rows,
            **builder.common,
        )
    shard = builder.shard
    values = partial(shard.split, name, whole.value_heads, "value heads")
    split_keys = shard.split if block.interleaved else shard.split_or_replicate
    keys = partial(split_keys, name, whole.key_heads, "key heads")
    heads, width = values(), values(whole.value_dim)
    channels = end_to_end(keys(whole.key_dim), keys(whole.key_dim), width)
    request = attrs.evolve(whole, key_heads=size_of(keys()), value_heads=size_of(heads))

    def by_key_head(sizes: Sequence[int], *widths: int) -> Outputs:
        """A projection that has, for one key head after another, sections of those sizes."""
        step = sum(sizes)
        order = [
            head * step + row
            for start, end in pairwise(accumulate(sizes, initial=0))
            for head in range(request.key_heads)
            for row in range(start, end)
        ]
        return Outputs([keys(step)], widths, order)

    parts: Parts
    if block.interleaved:
        each = whole.value_heads // whole.key_heads
        qkvz = [whole.key_dim] * 2 + [each * whole.value_dim] * 2
        parts = {
            "in_proj_qkvz": by_key_head(qkvz, request.channels, size_of(width)),
            "in_proj_ba": by_key_head([each, each], size_of(heads), size_of(heads)),
        }
    else:
        qkv = Outputs(channels, [request.channels])
        parts = {"in_proj_qkv": qkv, "in_proj_z": width, "in_proj_b": heads, "in_proj_a": heads}

    def list_weights() -> Weights:
        gain = builder.vector(f"{name}.norm.weight", request.value_dim)
        return _recurrence_weights(builder, name, request, channels, heads) | {"norm": gain}

    return RecurrenceBlock(
        project=builder.projections(name, parts, norm=norm),
        mix=Layer(name, request, list_weights),
        out=builder.output(name, "out_proj", width),
    )


def mamba2(builder: Builder, name: str, norm: str, block: blocks.Mamba2) -> RecurrenceBlock:
    """A group stays on one rank, since the gated norm spans its heads."""
    groups = partial(builder.shard.split, name, block.groups, "groups")
    by_head = partial(builder.shard.split, name, block.heads, "heads")
    heads, inner, state = by_head(), by_head(block.head_dim), groups(block.state_size)
    with builder.blaming(block.module):
        request = RecurrenceRequest(
            mamba2=True,
            key_heads=size_of(groups()),
            value_heads=size_of(heads),
            key_dim=block.state_size,
            value_dim=block.head_dim,
            conv_width=block.conv_width,
            eps=builder.decoder.norm.eps,
            draft_rows=builder.draft_rows,
            **builder.common,
        )
    channels = end_to_end(inner, state, state)
    z_xbc_dt = Outputs(
        end_to_end(inner, inner, state, state, heads),
        [size_of(inner), request.channels, size_of(heads)],
    )

    def list_weights() -> Weights:
        biases = (Stored.rows(f"{name}.conv1d.bias", each) for each in channels)
        return _recurrence_weights(builder, name, request, channels, heads) | {
            "norm": builder.vector(f"{name}.norm.weight", inner),
            "conv_bias": Parameter.stored_as(builder.dtype, *biases),
            "skip": builder.vector(f"{name}.D", heads, torch.float32),
        }

    return RecurrenceBlock(
        project=builder.projections(name, {"in_proj": z_xbc_dt}, norm=norm),
        mix=Layer(name, request, list_weights),
        out=builder.output(name, "out_proj", inner),
    )


def _recurrence_weights(
    builder: Builder, name: str, request: RecurrenceRequest, channels: list[Extent], heads: Extent
) -> Weights:
    """The weights that both rules have, and under the same names."""
    taps = (Stored.rows(f"{name}.conv1d.weight", each, 1, request.conv_width) for each in channels)
    conv = Parameter.stored_as(builder.dtype, *taps)
    field = attrs.evolve(conv.field, shape=(request.channels, request.conv_width))
    return {
        "conv": attrs.evolve(conv, field=field),
        # These two are exponentiated, and some checkpoints store them in float32.
        "a_log": builder.vector(f"{name}.A_log", heads, torch.float32),
        "dt_bias": builder.vector(f"{name}.dt_bias", heads, torch.float32),
    }
