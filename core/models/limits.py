"""What a config may ask for: the largest sizes, and the settings that are refused."""

from core.checkpoint.config import Config
from core.models.rope import short_rope_span, stretched_length

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 4096
MAX_CONV_WIDTH = 64
MAX_EXPERTS = 16384
MAX_WIDTH = 2**20
MAX_VOCABULARY = 2**24

_UNSTATED_CONTEXT = 32768
"""The longest automatic context for a config that states no limit."""

_NEUTRAL = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "alibi": False,
    "rope_interleaved": False,
    "rope_traditional": False,
    "no_rope_layers": [],
    "per_layer_config": {},
    "num_kv_shared_layers": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "logit_scale": 1,
    "scale_emb": 1,
    "scale_depth": None,
    "query_pre_attn_scalar": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "attention_multiplier": None,
    "mlp_bias": False,
}
"""Settings that change the result in some engine, each with the value at which it does not.

Any other value is refused, unless the family has read the key and so takes it into account.
"""


def capped_context(config: Config, wanted: int) -> int:
    """Lower `wanted` to the model's limit.

    Rope scaling raises that limit, but not past the context at which attention would need a setting
    that we lack.
    """
    if wanted <= (stated := config.count("max_position_embeddings", wanted)):
        return wanted
    stretched = min([stretched_length(config, stated), *_attention_spans(config).values()])
    return min(wanted, max(stated, stretched))


def longest_context(config: Config) -> int:
    """The model's limit, or less if attention would need a setting that we lack before that."""
    limit = _UNSTATED_CONTEXT
    if "max_position_embeddings" in config:
        limit = stretched_length(config, config.count("max_position_embeddings"))
    return min([limit, *_attention_spans(config).values()])


def refuse_unsupported(config: Config, max_context: int) -> None:
    """Refuse what the config asks for and would not get. The family must have read it before."""
    classes = config.items("architectures", str)
    if classes and not any(
        c.endswith(("ForCausalLM", "ForConditionalGeneration")) for c in classes
    ):
        raise config.refusal(f"architectures has {classes[0]}, which is no causal language model")
    for key in ("hidden_act", "output_gate_type"):
        if key in config.consulted:
            continue
        if (activation := config.text(key, "silu")) not in ("silu", "swish"):
            raise config.refusal(f"{key} {activation!r} is not supported; silu is")
    for key, neutral in _NEUTRAL.items():
        if key not in config.consulted:
            config.require(key, neutral)
    for setting, span in _attention_spans(config).items():
        if span < max_context:  # A span that covers the whole context has no effect.
            raise config.refusal(f"{setting} is not supported; set max_context to {span} or less")


def _attention_spans(config: Config) -> dict[str, int]:
    """The unsupported attention settings, each with the context up to which it has no effect."""
    spans = {}
    if "sliding_window" not in config.consulted and _asks_for_window(config):
        # A copy is read, so that the key does not count as consulted.
        unread = Config(config.values, config.origin)
        spans["this way of setting a sliding window"] = unread.count("sliding_window", 4096)
    if span := short_rope_span(config):
        spans["the long_factor of the rope type 'longrope'"] = span
    if "attention_chunk_size" in config:
        spans["an attention_chunk_size"] = config.count("attention_chunk_size")
    if (dual := config.section("dual_chunk_attention_config")).values:
        chunk = dual.count("chunk_size")
        plain = chunk - dual.count("local_size", least=0, most=chunk - 1)
        trained = dual.count("original_max_position_embeddings", plain)
        spans["a dual_chunk_attention_config"] = min(plain, trained)
    return spans


def _asks_for_window(config: Config) -> bool:
    is_listed = "sliding_attention" in config.items("layer_types", str)
    is_enabled = config.flag("use_sliding_window", "sliding_window" in config)
    return (is_listed or is_enabled) and not config.is_null("sliding_window")
