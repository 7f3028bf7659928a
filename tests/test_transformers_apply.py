"""`apply`: a transformers model gives what it gave before, and says what became of it."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from torch import nn

from core import ArchfitError
from core.integrations import transformers as hf
from core.models.families.qwen3_5 import DELTA_NET_CLASSES
from support import needs_shared, relative_error
from support.acceptance import acceptance
from support.fake_plugins import offering
from support.integration import applied, generated, logits_in_steps, padded_batch, plugins_of
from support.models import CONFIGS, OTHER_CONFIGS, oracle_logits, random_tokens, tokens_without_ties
from support.writers import mixed_checkpoint

HYBRID = "qwen3_5_moe_text"


def require_same_generation(model, oracle, inputs, **keywords):
    (tokens, logits), (wanted, expected) = (
        generated(each, inputs, **keywords) for each in (model, oracle)
    )
    assert torch.equal(tokens, wanted)
    assert relative_error(logits, expected) < 1e-5


@pytest.mark.parametrize("family", [*CONFIGS, *OTHER_CONFIGS])
def test_a_padded_batch_generates_what_it_did(tiny, family):
    _, oracle = tiny(family)
    require_same_generation(applied(oracle), oracle, padded_batch())


@needs_shared
@pytest.mark.parametrize("name", ["qwen3_5-bf16", "qwen3_5_moe-bf16"])
def test_a_model_with_a_vision_tower(name):
    folder, tokens, expected, _ = acceptance(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    assert "model.visual.blocks.0.attn.qkv" in hf.apply(model).replaced
    assert relative_error(oracle_logits(model, tokens), expected) < 1e-4


@pytest.mark.parametrize("max_step_tokens", [1, 2, 5, 30])
def test_a_batch_may_have_more_rows_than_a_backend_takes(tiny, plug, max_step_tokens):
    strict = "lambda r, w, d: lambda x: product(r, w, d)(x[: r.max_rows])"
    plug("strict", offering(f"backend(build={strict})"))
    _, oracle = tiny(HYBRID)
    model = applied(oracle, max_step_tokens=max_step_tokens)
    assert plugins_of(model) == {"strict", "reference"}
    require_same_generation(model, oracle, padded_batch(), tokens=2)


@pytest.mark.parametrize("cuts", [[1], [2, 3], [3, 4, 5, 11], range(1, 20)], ids=str)
def test_a_recurrence_goes_on_from_the_cache(tiny, cuts):
    _, oracle = tiny(HYBRID)
    tokens = random_tokens(20)
    found = logits_in_steps(applied(oracle), tokens, cuts)
    assert relative_error(found, oracle_logits(oracle, tokens)) < 1e-5


def test_either_model_goes_on_from_the_others_cache(tiny):
    _, oracle = tiny(HYBRID)
    models, tokens = [oracle, applied(oracle)], random_tokens(12)
    for order in (models, models[::-1]):
        cache = transformers.DynamicCache(config=oracle.config)
        pieces = torch.tensor([tokens]).tensor_split([6, 7, 10], dim=1)
        logits = [
            model(piece, past_key_values=cache).logits[0]
            for model, piece in zip(order * 2, pieces, strict=True)
        ]
        assert relative_error(torch.cat(logits), oracle_logits(oracle, tokens)) < 1e-5


@pytest.mark.parametrize(
    "keywords",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}],
    ids=str,
)
def test_other_ways_to_generate(tiny, keywords):
    _, oracle = tiny(HYBRID)
    require_same_generation(applied(oracle), oracle, padded_batch(), **keywords)


@pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"),
    reason="this transformers cannot roll a recurrence back",
)
@pytest.mark.parametrize(("kept", "undone"), [(3, 1), (3, 3), (4, 4), (9, 2)])
def test_tokens_can_be_taken_back(tiny, kept, undone):
    _, oracle = tiny(HYBRID)
    model, tokens = applied(oracle), random_tokens(12)
    ids, cache = torch.tensor([tokens]), transformers.DynamicCache(config=oracle.config)
    model(ids[:, :5], past_key_values=cache)
    cache.activate_past_recording(recurrent_states_to_keep=kept)
    model(torch.cat([ids[:, 5 : 9 - undone], ids[:, :undone]], dim=1), past_key_values=cache)
    cache.crop(-undone)
    found = model(ids[:, 9 - undone :], past_key_values=cache).logits[0]
    assert relative_error(found, oracle_logits(oracle, tokens)[9 - undone :]) < 1e-5


def test_torch_compile_makes_one_graph_of_a_step(tmp_path):
    oracle = mixed_checkpoint(tmp_path)
    model, graphs = hf.load(tmp_path, device="cpu"), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # which functionalizes

    settings = transformers.CompileConfig(backend=backend, fullgraph=True, mode=None)
    settings._compile_all_devices = True
    inputs = padded_batch()
    _, found = generated(model, inputs, cache_implementation="static", compile_config=settings)
    assert relative_error(found, generated(oracle, inputs)[1]) < 1e-5
    (code,) = graphs
    assert len(re.findall(r"= torch\.ops\.archfit\.", code)) == len(hf.apply(model).replaced)


def test_the_report_has_every_module_with_weights(tiny):
    _, oracle = tiny(HYBRID)
    report = hf.apply(applied(oracle))
    owners = {name.rpartition(".")[0] for name, _ in oracle.named_parameters()}
    inside = {f"model.layers.{i}.linear_attn.{part}" for i in (0, 2) for part in ("conv1d", "norm")}
    routers = {f"model.layers.{i}.mlp.gate" for i in range(3)}
    assert set(report.left) == {"model.embed_tokens", "model.layers.1.self_attn", *routers}
    assert set(report.replaced) == owners - inside - set(report.left)
    assert re.search(r"replaced +reference.torch\n.* 2 x linear_attn,", str(report))
    assert re.search(
        r"left +archfit has no operation for Embedding\n +1 x model.embed", str(report)
    )


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("gpt_oss", "model.layers.0.mlp.experts", "a bias"),
        ("olmoe", "model.layers.0.mlp.experts", "not silu"),
        ("gpt2", "transformer.h.0.attn.c_attn", "no operation for Conv1D"),
    ],
)
def test_what_differs_from_our_operations_is_left(tiny, family, name, reason):
    assert reason in hf.apply(applied(tiny(family)[1])).left[name]


class CenteredRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x):
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, eps=self.eps)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_modules_that_others_have_changed_are_left(tiny):
    model = copy.deepcopy(tiny("qwen3_5_text")[1])
    first, _, last = model.model.layers
    model.model.norm, model.lm_head = CenteredRMSNorm(128), Doubling(128, 200)
    first.mlp.up_proj.forward = lambda x: x @ first.mlp.up_proj.weight.T + 1
    first.linear_attn.norm.activation = "sigmoid"
    last.mlp.up_proj.weight = nn.Parameter(last.mlp.up_proj.weight.T.contiguous().T)
    expected = oracle_logits(model, tokens := random_tokens(6))
    left = hf.apply(model).left
    assert "does not compute" in left["model.norm"]
    assert "not a plain nn.Linear" in left["lm_head"]
    assert "replaced its forward" in left["model.layers.0.mlp.up_proj"]
    assert "sigmoid, not silu" in left["model.layers.0.linear_attn"]
    assert "not contiguous" in left["model.layers.2.mlp.up_proj"]
    assert relative_error(oracle_logits(model, tokens), expected) < 1e-5


@pytest.mark.parametrize("name", DELTA_NET_CLASSES)
def test_each_delta_net_that_is_taken_by_name(tiny, name):
    family = re.sub(r"(?<=.)([A-Z])", r"_\1", name.removesuffix("GatedDeltaNet")).lower()
    family = family.removesuffix("_text")
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    host = copy.deepcopy(tiny("qwen3_5_text")[1])
    host.config.output_gate_type = None
    host.model.layers[0].linear_attn = getattr(code, name)(host.config, 0)
    expected = oracle_logits(host, tokens := random_tokens(9))
    assert "model.layers.0.linear_attn" in hf.apply(host).replaced
    assert relative_error(oracle_logits(host, tokens), expected) < 1e-5


def test_hooks_ties_and_saving_stay(tiny, tmp_path):
    _, oracle = tiny("qwen2")
    model, seen = copy.deepcopy(oracle), []
    model.lm_head.register_forward_hook(lambda module, inputs, out: seen.append(out.shape))
    hf.apply(model)
    assert model.to("cpu").float() is model
    out = model(torch.tensor([[1, 2, 3]]), output_hidden_states=True)
    assert (seen, len(out.hidden_states)) == ([(1, 3, 200)], 3)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(oracle_logits(saved, [1, 2, 3]), oracle_logits(oracle, [1, 2, 3]))


def test_a_model_that_shares_the_config_is_not_touched(tiny):
    model = copy.deepcopy(tiny("mixtral")[1])
    twin = copy.deepcopy(model, {id(model.config): model.config})
    hf.apply(model)
    model.set_experts_implementation("eager")
    assert relative_error(oracle_logits(model, [1, 2]), oracle_logits(twin, [1, 2])) < 1e-5


def test_autocast_changes_no_backend(tiny):
    model = applied(tiny("llama")[1])
    x = torch.randn(2, 128).bfloat16()
    with torch.autocast("cpu"):
        found = model.lm_head(x)
    assert torch.equal(found, model.lm_head(x.float()))
    assert model.lm_head(x.float()[:0]).shape == (0, 200)


CHANGES = {
    "be moved or cast": lambda model, _: model.half(),
    "be copied": lambda model, _: copy.deepcopy(model),
    "or pickled": lambda model, _: pickle.dumps(model),
    "take other weights": lambda model, _: model.load_state_dict(
        {"model.embed_tokens.weight": torch.zeros(200, 128)}, strict=False
    ),
    "cannot be saved": lambda model, folder: model.save_pretrained(folder),
    "on archfit's backends already": lambda model, _: hf.apply(model, force="reference"),
    "cannot be moved": lambda model, _: model.model.half(),
    "saved: its experts": lambda model, folder: model.model.save_pretrained(folder),
    "copied or pickled": lambda model, _: copy.deepcopy(model.model.layers),
    "computes no gradients": lambda model, _: model(
        inputs_embeds=torch.ones(1, 2, 128, requires_grad=True)
    ),
    "was given torch.float16": lambda model, _: model.lm_head(torch.ones(1, 128).half()),
    "takes 128 inputs, not 64": lambda model, _: model.lm_head(torch.ones(2, 64)),
    "packed sequences": lambda model, _: model(
        torch.tensor([[1, 2]]), cu_seq_lens_q=torch.tensor([0, 1, 2])
    ),
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_would_go_wrong_is_refused_and_changes_nothing(tiny, tmp_path, message):
    model = applied(tiny(HYBRID)[1])
    before = oracle_logits(model, [1, 2, 3])
    with pytest.raises(ArchfitError, match=message):
        CHANGES[message](model, tmp_path)
    assert torch.equal(oracle_logits(model, [1, 2, 3]), before)


def swap(path, *shape):
    owner, _, name = path.rpartition(".")
    parameter = nn.Parameter(torch.ones(shape), requires_grad=False)
    return lambda model: setattr(model.get_submodule(owner), name, parameter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.resize_token_embeddings(208, mean_resizing=False), "another weight"),
        (swap("lm_head.bias", 200), "another bias"),
        (swap("model.norm.weight", 128), "another weight"),
        (swap("model.layers.0.linear_attn.conv1d.weight", 224, 1, 4), "another weight"),
        (swap("model.layers.0.linear_attn.A_log", 6), "another A_log"),
        (lambda model: model.lm_head.requires_grad_(), "computes no gradients"),
    ],
)
def test_a_parameter_that_is_changed_afterwards_is_noticed(tiny, change, message):
    model = copy.deepcopy(tiny("qwen3_5_text")[1])
    model.config.tie_word_embeddings = True
    model.tie_weights(recompute_mapping=True)
    hf.apply(model)
    change(model)
    with pytest.raises(ArchfitError, match=message):
        model.lm_head(model.model(torch.tensor([[1]])).last_hidden_state.detach())


def test_hooks_see_no_probe_and_are_never_passed_over(tiny):
    model, seen = copy.deepcopy(tiny("qwen3_5_text")[1]), []
    model.model.norm.register_forward_hook(lambda module, inputs, out: seen.append(out.shape))
    model.model.layers[0].linear_attn.norm.register_forward_hook(lambda *call: 2 * call[-1])
    nn.utils.spectral_norm(model.lm_head)
    expected, report = oracle_logits(model, [1, 2]), hf.apply(model)
    assert "has a hook" in report.left["model.layers.0.linear_attn"]
    assert "not a plain nn.Linear" in report.left["lm_head"]
    assert relative_error(oracle_logits(model, [1, 2]), expected) < 1e-5
    assert seen == [(1, 2, 128)] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: hf.apply(nn.Linear(2, 2)), "takes a transformers model, not a Linear"),
        (lambda model: hf.apply(model, dtype="float16"), "dtype is no keyword here"),
        (lambda model: hf.apply(model, max_step_tokens=0), "max_step_tokens must be"),
        (lambda model: hf.apply(model, force="nobody"), "cannot force 'nobody'"),
        (lambda model: model.lm_head.to("meta") and hf.apply(model), "is on cpu and meta"),
    ],
)
def test_bad_arguments_leave_the_model_alone(tiny, call, message):
    model = copy.deepcopy(tiny("llama")[1])
    with pytest.raises(ArchfitError, match=message):
        call(model)
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear


def test_a_model_still_works_after_a_backend_fails_to_build(tiny, plug):
    failing = "lambda r, w, d: product(r, w, d) if r.out_features != 200 else 1 / 0"
    plug("faulty", offering(f"backend(build={failing})"))
    _, oracle = tiny("mixtral")
    model = copy.deepcopy(oracle)
    with pytest.raises(ArchfitError, match=r"faulty\.fast failed to build"):
        hf.apply(model)
    assert "stopped before" in hf.apply(model).left["lm_head"]
    assert relative_error(oracle_logits(model, [1, 2]), oracle_logits(oracle, [1, 2])) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["llama", HYBRID, "wide_hybrid", "qwen3_next", "mixtral", "gemma3_text"]
)
def test_float16_through_the_plugins(tiny, family):
    _, oracle = tiny(family)
    has_experts = hasattr(oracle.config, "num_experts_per_tok")
    tokens = tokens_without_ties(oracle, 90) if has_experts else random_tokens(90)
    model = applied(oracle, "cuda", torch.float16, max_step_tokens=48)
    assert "reference" not in plugins_of(model)
    assert not any("reference" in reason for reason in hf.apply(model).left.values())
    for cuts in ([], [70, *range(75, 90)]):
        found = logits_in_steps(model, tokens, cuts)
        assert relative_error(found, oracle_logits(oracle, tokens)) < 8e-3


@pytest.mark.gpu
def test_on_a_gpu_transformers_keeps_what_only_a_reference_could_run(tiny, caplog):
    _, oracle = tiny(HYBRID)
    model, tokens = applied(oracle, "cuda"), random_tokens(20)
    assert "only the slow reference" in hf.apply(model).left["model.layers.0.linear_attn"]
    assert plugins_of(model) == {"dense"}
    assert "falls back" not in caplog.text
    assert relative_error(oracle_logits(model, tokens), oracle_logits(oracle, tokens)) < 1e-4
    assert plugins_of(applied(oracle, "cuda", force="reference")) == {"reference"}
