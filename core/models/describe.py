"""From a checkpoint's config to a `Model`, or to one rank's part of it."""

from collections.abc import Mapping
from typing import Self, assert_never

import attrs
import torch

from core.checkpoint import Config, Quantization, QuantizationReader, Repository, Stored
from core.checkpoint.drafts import draft_entries
from core.checkpoint.parameters import Matrix, Parameter
from core.checkpoint.quantization.drafts import DraftQuantization
from core.checkpoint.quantization.names import tensor_names
from core.checkpoint.quantization.readers import read_quantization
from core.checkpoint.quantization.scheme import DENSE
from core.checkpoint.tensors import require_stored
from core.errors import ArchfitError
from core.formats import DenseWeight
from core.models import blocks, feed_forward, mixers
from core.models.builder import Builder
from core.models.drafts import Drafting, draft_head, int4_copy
from core.models.family import Decoder, Family, family_of, read_decoder
from core.models.layers import Block, Model, PostNormBlock, embedding_rows, parameters_of, parts_of
from core.models.limits import capped_context, longest_context, refuse_unsupported
from core.models.shard import Shard, SplitError
from core.models.speculation import Speculation
from core.syntax import ToolSyntax

_REMOTE_CODE_NOTE = "the code that the config's auto_map names is not run, only its model_type's"


@attrs.frozen(kw_only=True)
class Description:
    """What a checkpoint's family and quantization reader make of its config."""

    repository: Repository
    config: Config
    decoder: Decoder
    quantization: Quantization
    tool_syntaxes: tuple[ToolSyntax, ...]
    max_context: int
    kv_fp8: bool
    drafting: Drafting | None = None

    @classmethod
    def read(
        cls,
        repository: Repository,
        config: Config,
        families: Mapping[str, Family],
        readers: Mapping[str, QuantizationReader],
        max_context: int | None,
        kv_fp8: bool = False,
    ) -> Self:
        """`max_context` is lowered to the model's limit. None asks for the longest that can run."""
        decoder = read_decoder(config, families)
        if decoder.tied and _has_own_head(repository, config):
            decoder = attrs.evolve(decoder, tied=False)
        if max_context is None:
            max_context = decoder.max_context or longest_context(config)
        max_context = capped_context(config, min(max_context, decoder.max_context or max_context))
        refuse_unsupported(config, max_context)
        if "norm_topk_prob" not in config.consulted:  # it must then agree with the family
            for renormalize in {b.renormalize for b in decoder.blocks if isinstance(b, blocks.Moe)}:
                config.require("norm_topk_prob", renormalize)
        quantization = read_quantization(repository, config, readers)
        if quantization.scheme_of("embed_tokens", only_if_listed=True) != DENSE:
            raise config.refusal("a quantized embedding is not supported")
        return cls(
            repository=repository,
            config=config,
            decoder=decoder,
            quantization=quantization,
            tool_syntaxes=family_of(config, families).tool_syntaxes,
            max_context=max_context,
            kv_fp8=kv_fp8,
        )

    def with_drafts(self, speculation: Speculation, dtype: torch.dtype) -> Self:
        """Add a drafter. A draft head is refused if the headers show that it would not load."""
        if speculation.drafter != "mtp":
            return attrs.evolve(self, drafting=Drafting(speculation=speculation))
        if self.decoder.draft_layer is None:
            family = self.config.text("model_type")
            raise ArchfitError(f"the family {family} has no draft head for this config")
        entries = draft_entries(self.repository)
        quantization = DraftQuantization.of(self.quantization, entries)
        if entries is not None:
            builder = attrs.evolve(self._builder(dtype, 1, Shard()), quantization=quantization)
            head = draft_head(builder, output=None)
            own = [each for each in parameters_of(parts_of(head)) if each is not head.final_gain]
            require_stored(entries, own, self.repository.name)
        drafting = Drafting(speculation=speculation, quantization=quantization)
        return attrs.evolve(self, drafting=drafting)

    def model(self, dtype: torch.dtype, step_rows: int, head_rows: int, shard: Shard) -> Model:
        """Build the part of the model that `shard` holds.

        If it cannot be split that way, the error lists the numbers of ranks that work.
        """
        if dtype == torch.float16 and self.decoder.overflows_float16:
            raise self.config.refusal(
                "this family's activations overflow float16, so it runs only in bfloat16, which "
                'takes sm_80 or later, or with dtype="float32"'
            )

        def can_split(ranks: int) -> bool:
            try:
                self._part(dtype, step_rows, head_rows, Shard(0, ranks))
            except SplitError:
                return False
            return True

        try:
            return self._part(dtype, step_rows, head_rows, shard)
        except SplitError as error:
            problem = str(error)
        sizes = filter(can_split, range(1, self._most_ranks + 1))
        raise self.config.refusal(
            f"it cannot be split among {shard.ranks} ranks: {problem}. "
            f"The sizes that work for tensor_parallel: {', '.join(map(str, sizes))}"
        )

    @property
    def _notes(self) -> tuple[str, ...]:
        notes, kv_cache = self.quantization.notes, self.quantization.kv_cache
        notes += kv_cache.notes(self.kv_fp8) if kv_cache else ()
        return notes + (_REMOTE_CODE_NOTE,) * ("auto_map" in self.config)

    @property
    def _most_ranks(self) -> int:
        """An upper bound on the number of ranks, since each needs a head of its own."""
        found = self.decoder.blocks
        heads = [b.heads for b in found if isinstance(b, blocks.Attention | blocks.Mamba2)]
        heads += [b.value_heads for b in found if isinstance(b, blocks.GatedDeltaNet)]
        return min(heads, default=1)

    def _builder(self, dtype: torch.dtype, step_rows: int, shard: Shard) -> Builder:
        return Builder(
            config=self.config,
            decoder=self.decoder,
            quantization=self.quantization,
            dtype=dtype,
            kv_fp8=self.kv_fp8,
            max_context=self.max_context,
            max_rows=step_rows,
            shard=shard,
            draft_rows=self.drafting.speculation.draft_rows if self.drafting else 0,
        )

    def _part(self, dtype: torch.dtype, step_rows: int, head_rows: int, shard: Shard) -> Model:
        decoder, drafting = self.decoder, self.drafting
        builder = self._builder(dtype, step_rows, shard)
        speculation = drafting.speculation if drafting else None
        built = tuple(
            _build(builder, f"layers.{index}", block)
            for index, layer in enumerate(decoder.layers)
            for block in layer
        )
        tokens = shard.tokens_held(decoder.vocabulary)
        embedding = embedding_rows(dtype, tokens, decoder.hidden)
        (head,) = builder.projections(
            "",
            {"lm_head": tokens},
            norm=None if drafting and drafting.quantization else "norm.weight",
            only_if_listed=decoder.tied,
            alpha=decoder.logit_scale,
            max_rows=speculation.most_rows(head_rows, step_rows) if speculation else head_rows,
        )
        # A quantized head has tensors of its own.
        if decoder.tied and head.request.format == "dense":
            shared = head.weights | {"weight": Matrix(DenseWeight, {"values": embedding})}
            head = attrs.evolve(head, list_weights=lambda: shared)
        drafter = None
        if drafting and drafting.quantization:
            output = int4_copy(head.request, head_rows) if drafting.copies_head else None
            drafter = draft_head(attrs.evolve(builder, quantization=drafting.quantization), output)
        scale = decoder.embedding_scale
        if decoder.rounds_embedding_scale:
            scale = torch.tensor(scale, dtype=dtype, device="cpu").item()
        return Model(
            repository=self.repository,
            shard=shard,
            dtype=dtype,
            kv_fp8=self.kv_fp8,
            max_context=self.max_context,
            max_step_tokens=step_rows,
            page_size=mixers.PAGE_SIZE,
            vocabulary=decoder.vocabulary,
            embedding=embedding,
            embedding_scale=scale,
            blocks=built,
            head=head,
            scored_rows=head_rows,
            logit_cap=decoder.logit_cap,
            tool_syntaxes=self.tool_syntaxes,
            notes=self._notes,
            speculation=speculation,
            draft_head=drafter,
        )


def _has_own_head(repository: Repository, config: Config) -> bool:
    """Whether a wrapper's default contradicts its untied text model, whose head is stored.

    transformers saves that default, and on loading then leaves the head untied.
    """
    is_contradicted = not config.section("text_config").flag("tie_word_embeddings", True)
    return is_contradicted and "lm_head.weight" in tensor_names(repository)


def _build(builder: Builder, layer: str, block: blocks.Block) -> Block:
    norm = f"{layer}.{block.norm}.weight"
    if isinstance(block, blocks.PostNorm):
        scale = None
        if block.stream_scale:
            stored = Stored(f"{layer}.{block.stream_scale}", (1,))
            scale = Parameter.stored_as(torch.float32, stored, typical=(0.5, 1.0))
        inner = tuple(_build(builder, layer, each) for each in block.blocks)
        gain = builder.vector(norm, builder.decoder.hidden)
        return PostNormBlock(inner, builder.decoder.norm, gain, scale)
    name = f"{layer}.{block.module}" if block.module else layer
    match block:
        case blocks.Attention():
            return mixers.attention(builder, name, norm, block)
        case blocks.GatedDeltaNet():
            return mixers.gated_delta_net(builder, name, norm, block)
        case blocks.Mamba2():
            return mixers.mamba2(builder, name, norm, block)
        case blocks.Mlp():
            return feed_forward.mlp(builder, name, norm, block)
        case blocks.Moe():
            return feed_forward.moe(builder, name, norm, block)
    assert_never(block)


@attrs.frozen(kw_only=True)
class Blueprint:
    """All that makes a `Model` except its context and step, so that plans can try several."""

    description: Description
    readers: Mapping[str, QuantizationReader]
    dtype: torch.dtype
    most_sequences: int
    shard: Shard

    def model(self, max_context: int, step: int) -> Model:
        """`max_context` is lowered to the description's."""
        max_context = min(max_context, self.description.max_context)
        description = attrs.evolve(self.description, max_context=max_context)
        return description.model(self.dtype, step, min(self.most_sequences, step), self.shard)

    def like(self, other: Model) -> Model:
        """The model with the context and the step of another."""
        return self.model(other.max_context, other.max_step_tokens)

    def with_drafts(self, speculation: Speculation) -> Self:
        return attrs.evolve(self, description=self.description.with_drafts(speculation, self.dtype))

    def with_full_head(self) -> Self:
        """The same model, whose draft head gets no 4-bit copy of its head."""
        assert self.description.drafting
        drafting = attrs.evolve(self.description.drafting, copies_head=False)
        return attrs.evolve(self, description=attrs.evolve(self.description, drafting=drafting))

    def in_awq(self, group: int) -> Self:
        """The same model with every layer in AWQ, in groups of that size."""
        settings = Config({"group_size": group}, self.description.config.origin)
        awq = self.readers["awq"].read(settings, self.description.repository)
        return attrs.evolve(self, description=attrs.evolve(self.description, quantization=awq))
