"""What a config may ask for: the largest sizes, and the features that are refused."""

from core.checkpoint.config import Config
from core.model.families import Family, Window
from core.model.rope import stretched_length

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 4096
MAX_CONV_WIDTH = 64
MAX_EXPERTS = 16384
MAX_WIDTH = 2**20
MAX_VOCABULARY = 2**24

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
}
"""Settings that change the result in some engine, each with the value at which it does not."""

_NEUTRAL_OUTSIDE_GRANITE = {
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "attention_multiplier": None,
}


def capped_context(config: Config, family: Family, wanted: int) -> int:
    """By the model's limit. Rope scaling raises that as far as attention stays plain."""
    if wanted <= (stated := config.count("max_position_embeddings", wanted)):
        return wanted
    stretched = min([stretched_length(config, stated), *_attention_spans(config, family).values()])
    return min(wanted, max(stated, stretched))


def refuse_unsupported(config: Config, family: Family, max_context: int) -> None:
    classes = config.items("architectures", str)
    if classes and not any(
        c.endswith(("ForCausalLM", "ForConditionalGeneration")) for c in classes
    ):
        raise config.refusal(f"architectures has {classes[0]}, which is no causal language model")
    for key in ("hidden_act", "output_gate_type"):
        if (activation := config.text(key, "silu")) not in ("silu", "swish"):
            raise config.refusal(f"{key} {activation!r} is not supported; silu is")
    for key, neutral in _neutral_values(family).items():
        if key in config and config.values[key] != neutral:
            raise config.refusal(f"{config.quote(key)} is not supported in this family")
    for feature, span in _attention_spans(config, family).items():
        if span < max_context:  # one that holds the whole context changes nothing
            raise config.refusal(f"{feature} is not supported; set max_context to {span} or less")


def _neutral_values(family: Family) -> dict[str, object]:
    neutral: dict[str, object] = dict(_NEUTRAL)
    if not family.granite:
        neutral |= _NEUTRAL_OUTSIDE_GRANITE
    if family.moe:
        neutral["mlp_bias"] = False
    if family.moe and family.renormalize:
        neutral["norm_topk_prob"] = True
    return neutral


def _attention_spans(config: Config, family: Family) -> dict[str, int]:
    """Each feature in use that is plain attention up to some number of tokens."""
    spans = {}
    if _is_windowed(config, family) and not config.is_null("sliding_window"):
        spans["a sliding window"] = config.count("sliding_window", 4096)
    if "attention_chunk_size" in config:
        spans["an attention_chunk_size"] = config.count("attention_chunk_size")
    if (dual := config.section("dual_chunk_attention_config")).values:
        chunk = dual.count("chunk_size")
        plain = chunk - dual.count("local_size", least=0, most=chunk - 1)
        trained = dual.count("original_max_position_embeddings", plain)
        spans["a dual_chunk_attention_config"] = min(plain, trained)
    return spans


def _is_windowed(config: Config, family: Family) -> bool:
    types = config.items("layer_types", str)
    if "sliding_attention" in types:
        return True
    match family.window:
        case Window.IF_GIVEN:
            return config.flag("use_sliding_window", "sliding_window" in config)
        case Window.BY_DEFAULT:
            return not types
        case Window.IF_ENABLED:
            return config.flag("use_sliding_window", False)
        case Window.UPPER_LAYERS_IF_ENABLED:
            if types or not config.flag("use_sliding_window", False):
                return False
            return config.count("max_window_layers", 28, least=0) < config.count(
                "num_hidden_layers"
            )
