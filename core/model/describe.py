"""From a config to a `Model`: which blocks there are, and in what order."""

from collections.abc import Callable

import attrs
import torch

from core.checkpoint.config import Config
from core.checkpoint.parameters import Matrix, Parameter, Stored
from core.checkpoint.quantization import DENSE, read_quantization
from core.checkpoint.repository import Repository
from core.model.blocks import PAGE_SIZE, BlockReader
from core.model.families import Family, family_of
from core.model.layers import Block, Model
from core.model.limits import MAX_LAYERS, MAX_VOCABULARY, capped_context, refuse_unsupported
from core.model.shard import Shard, SplitError
from core.ops import DenseWeight

_REMOTE_CODE_NOTE = "the code that the config's auto_map names is not run, only its model_type's"


def describe(
    repository: Repository,
    config: Config,
    dtype: torch.dtype,
    max_context: int,
    max_step_tokens: int,
    head_rows: int,
    shard: Shard,
) -> Model:
    """The part of it that `shard` holds."""
    family = family_of(config)
    max_context = capped_context(config, family, max_context)
    refuse_unsupported(config, family, max_context)
    quantization = read_quantization(repository, config)
    if quantization.scheme_of("embed_tokens", only_if_listed=True) != DENSE:
        raise config.refusal("a quantized embedding is not supported")
    reader = BlockReader(config, family, quantization, dtype, max_context, max_step_tokens, shard)

    blocks: list[Block] = []
    for index, kind in enumerate(_layer_types(config, family)):
        prefix = f"layers.{index}"
        mixer = reader.recurrence if kind == "linear_attention" else reader.attention
        feed_forward = reader.moe if _has_experts(config, family, index) else reader.mlp
        blocks += [mixer(prefix), feed_forward(prefix)]

    vocabulary = config.count("vocab_size", most=MAX_VOCABULARY)
    tokens = shard.tokens_held(vocabulary)
    embedding = Parameter.stored_as(
        dtype, Stored.rows("embed_tokens.weight", tokens, reader.hidden)
    )
    tied = config.flag("tie_word_embeddings", False)
    (head,) = reader.projections(
        "",
        {"lm_head": tokens},
        norm="norm",
        only_if_listed=tied,
        alpha=1 / reader.multiplier("logits_scaling"),
        max_rows=head_rows,
    )
    if tied and head.request.format == "dense":  # quantized, it has tensors of its own
        shared = head.weights | {"weight": Matrix(DenseWeight, {"values": embedding})}
        head = attrs.evolve(head, spell=lambda: shared)
    return Model(
        repository=repository,
        shard=shard,
        dtype=dtype,
        max_context=max_context,
        max_step_tokens=max_step_tokens,
        page_size=PAGE_SIZE,
        vocabulary=vocabulary,
        embedding=embedding,
        embedding_scale=reader.multiplier("embedding_multiplier"),
        blocks=tuple(blocks),
        head=head,
        notes=quantization.notes + (_REMOTE_CODE_NOTE,) * ("auto_map" in config),
    )


def split(part: Callable[[Shard], Model], shard: Shard, config: Config) -> Model:
    """`part(shard)`, or a refusal that names the numbers of ranks that would do."""
    try:
        return part(shard)
    except SplitError as error:
        problem = str(error)
    heads = config.count("num_attention_heads")
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and _can_split(part, n)]
    raise config.refusal(
        f"it cannot be split among {shard.ranks} ranks: {problem}. "
        f"The sizes that work for tensor_parallel: {', '.join(map(str, sizes))}"
    )


def _can_split(part: Callable[[Shard], Model], ranks: int) -> bool:
    try:
        part(Shard(0, ranks))
    except SplitError:
        return False
    return True


def _layer_types(config: Config, family: Family) -> list[str]:
    count = config.count("num_hidden_layers", most=MAX_LAYERS)
    period = config.count("full_attention_interval", 4) if family.hybrid else 1
    types = config.items("layer_types", str) or [
        "linear_attention" if (index + 1) % period else "full_attention" for index in range(count)
    ]
    known = {"full_attention", "linear_attention" if family.hybrid else "sliding_attention"}
    if unknown := set(types) - known:
        raise config.refusal(f"the layer type {min(unknown)!r} is not supported in this family")
    if len(types) != count:
        raise config.refusal(f"layer_types lists {len(types)} of {count} layers")
    return types


def _has_experts(config: Config, family: Family, index: int) -> bool:
    return (
        family.moe
        and index not in config.items("mlp_only_layers", int)
        and (index + 1) % config.count("decoder_sparse_step", 1) == 0
    )
