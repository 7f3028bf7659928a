"""Formats, quantization readers and families from plugins, with the example that has all three."""

import importlib
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import core
from core import ops, testing
from core.checkpoint import Repository, Stored
from core.checkpoint.header import DTYPES
from core.checkpoint.parameters import Parameter
from core.checkpoint.reader import Reader
from core.checkpoint.tensors import CheckpointTensors
from core.cli.check import check
from core.discovery.plugins import discover
from core.formats import Field, registry
from core.ops.load import ReferenceLoad
from support import ROOT, relative_error
from support.fake_plugins import HEADER, install, offering
from support.models import (
    edit_json,
    oracle_logits,
    random_tokens,
    stepwise_logits,
    write_checkpoint,
)
from support.ranks import part_of

EXAMPLE = ROOT / "examples/archfit-int8"
HOOKS = "from archfit_int8 import ARCHFIT_API, model_families, quantization_readers, weight_formats"
TOKENS = random_tokens(40)
IMPORTS = f"""{HEADER}
import attrs, torch
from archfit_int8 import GRANITE, INT8, READER
from core.checkpoint import Modules, Quantization, Scheme, Stored
from core.models import Attention, Decoder, Moe
from core.formats import Field
"""


def hook(name, *objects):
    return f"{IMPORTS}\n@core.hookimpl\ndef {name}():\n    return [{', '.join(objects)}]\n"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """The example's modules can be imported, and its format is forgotten after the test."""
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(registry, "_known", dict(registry._known))


@pytest.fixture
def example(plug):
    return plug("int8", HOOKS)


def quantized(family, folder):
    """An int8 checkpoint, and transformers' model with the weights that it stands for."""
    oracle = write_checkpoint(family, folder / "plain")
    importlib.import_module("archfit_int8.quantize").quantize(folder / "plain", folder / "int8")
    tensors = load_file(folder / "int8/model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale")]:
        weight = name.removesuffix("_scale")
        tensors[weight] = tensors[weight].float() * tensors.pop(name)[:, None]
    save_file(tensors, folder / "plain/model.safetensors", {"format": "pt"})
    return folder / "int8", type(oracle).from_pretrained(folder / "plain")


def formats_in_use(selection):
    return {(c["op"], c["format"], c["backend"]) for c in selection.to_dict()["choices"]}


def test_the_example_has_under_200_lines():
    files = [path for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".toml", ".md")]
    assert 100 < sum(len(path.read_text().splitlines()) for path in files) < 200


def logits_on_a_rank(rank, folder, places):
    sys.path[:0] = places
    try:
        with part_of(folder) as llm:
            return {"prefill": llm.logits(TOKENS), "decode": stepwise_logits(llm, [TOKENS], 1)[0]}
    finally:
        del sys.path[: len(places)]


@pytest.mark.parametrize(("family", "op"), [("granite", "gemm"), ("qwen3_moe", "moe")])
def test_its_checkpoints_give_the_right_logits_on_one_rank_and_two(
    example, two, tmp_path, family, op
):
    folder, oracle = quantized(family, tmp_path)
    expected = oracle_logits(oracle, TOKENS)
    with core.LLM(folder, device="cpu") as llm:
        assert (op, "int8", "reference.torch") in formats_in_use(llm.selection)
        assert relative_error(llm.logits(TOKENS), expected) < 1e-5
    for result in two.run(logits_on_a_rank, folder, [str(example), str(EXAMPLE)]):
        assert relative_error(result["prefill"], expected) < 1e-5
        assert relative_error(result["decode"], expected) < 1e-5


def load_with_a_plugin_on_one_rank(rank, folder, places):
    return logits_on_a_rank(rank, folder, places if rank else [])


def test_ranks_whose_families_read_a_config_differently_are_refused(plug, two, editable):
    site = plug("mine", hook("model_families", "attrs.evolve(GRANITE, name='qwen3')"))
    for error in two.errors(load_with_a_plugin_on_one_rank, editable, [str(site), str(EXAMPLE)]):
        assert "the ranks disagree in LLM(): the family's model.layers" in str(error)


@pytest.mark.gpu
def test_its_checkpoint_on_a_gpu(example, tmp_path):
    folder, oracle = quantized("granite", tmp_path)
    expected = oracle_logits(oracle, TOKENS)
    with core.LLM(folder, dtype="float16", max_batch=1) as llm:
        assert llm.selection.cuda_graphs
        for logits in (llm.logits(TOKENS), stepwise_logits(llm, [TOKENS], 1)[0]):
            assert relative_error(logits, expected) < 6e-3


def test_its_checkpoint_through_transformers(example, tmp_path):
    from core.integrations.transformers import load

    folder, oracle = quantized("granite", tmp_path)
    found = oracle_logits(load(folder, device="cpu"), TOKENS)
    assert relative_error(found, oracle_logits(oracle, TOKENS)) < 1e-5


def test_without_the_plugin_the_family_and_the_quantizer_are_refused(tmp_path):
    folder, _ = quantized("granite", tmp_path)
    with pytest.raises(core.ArchfitError, match="family 'granite' is not supported"):
        core.select_backends(folder, device="cpu")
    write_checkpoint("llama", folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "int8"})
    with pytest.raises(core.ArchfitError, match="quant_method 'int8' is not supported"):
        core.select_backends(folder, device="cpu")


KERNEL = """
def int8(request, weights, device):
    codes, scales = weights.weight.codes, weights.weight.scales
    return lambda x, residual=None: ((x.float() @ codes.float().T) * scales).to(x.dtype)
"""


def test_another_plugins_kernel_for_the_format_passes_the_kit_and_is_verified(example, plug, cache):
    plug("kernel", offering("backend(build=int8, formats=['int8'], tested_on=[])") + KERNEL)
    small = {"dtype": "float32", "in_features": 16, "out_features": 8, "max_rows": 4}
    request = ops.GemmRequest(format="int8", **small)  # before any plugin has been loaded
    (choice, _) = core.select_backends(requests=[request], device="cpu").choices.values()
    assert (choice.winner.name, choice.verification) == ("kernel.fast", "verified")
    case = testing.cases("kernel.fast")[0]
    assert "format=int8" in case.name
    case.run()


def test_a_hand_made_request_is_checked_once_its_format_is_known(example):
    request = ops.GemmRequest(
        format="int8", group_size=8, dtype="float32", in_features=16, out_features=8
    )
    with pytest.raises(core.ArchfitError, match="group_size is not for int8"):
        core.select_backends(requests=[request], device="cpu")


def test_only_archfit_check_asks_for_the_format_without_a_model(example, cache, trials):
    assert "int8" not in {
        format for _, format, _ in formats_in_use(core.select_backends(device="cpu"))
    }
    check(device="cpu")
    assert {job.request.op for job in trials if job.request.weight_format == "int8"} == {
        "gemm",
        "moe",
    }


def test_archfit_plugins_lists_them(example, archfit):
    listing = archfit("plugins")[1]
    assert "  format int8\n  quantization reader int8\n  family granite\n" in listing


UNFUSABLE = "lambda n, k, *_: {'codes': Field((k, n), torch.int8, (0, 1))}"
BROKEN = {
    "no format": (hook("weight_formats", "'int8'"), "not a core.formats.WeightFormat"),
    "no family": (hook("model_families", "INT8"), "not a core.models.Family"),
    "twins": (hook("quantization_readers", "READER", "READER"), "duplicate name 'int8'"),
    "a built-in format": (
        hook("weight_formats", "attrs.evolve(INT8, name='int4')"),
        "duplicate format int4, which the built-in plugin offers too",
    ),
    "transposed": (
        hook("weight_formats", f"attrs.evolve(INT8, fields={UNFUSABLE})"),
        "codes of the format int8 must have the outputs as its first axis",
    ),
    "no record": (hook("weight_formats", "attrs.evolve(INT8, record=dict)"), "subclass of Weight"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_wrong_extension_makes_its_plugin_broken(plug, fault):
    source, message = BROKEN[fault]
    plug("bad", source)
    (broken,) = core.select_backends(device="cpu").broken_plugins
    assert message in broken.error


def test_two_plugins_that_claim_one_family_are_both_broken(example, plug, tmp_path, caplog):
    plug("rival", hook("model_families", "GRANITE"))
    errors = {plugin.name: plugin.error for plugin in discover() if plugin.error}
    assert errors == {
        "int8": "duplicate family granite, which the plugin rival offers too",
        "rival": "duplicate family granite, which the plugin int8 offers too",
    }
    write_checkpoint("granite", tmp_path)
    with pytest.raises(core.ArchfitError, match="family 'granite' is not supported"):
        core.select_backends(tmp_path, device="cpu")
    assert errors["int8"] in caplog.text


def test_a_plugins_family_replaces_a_built_in_one_and_the_plan_says_so(plug, editable):
    plug("mine", hook("model_families", "attrs.evolve(GRANITE, name='qwen3')"))
    edit_json(editable / "config.json", embedding_multiplier=3.0)
    selection = core.select_backends(editable, device="cpu")
    assert selection.model.embedding_scale == 3
    assert "the plugin mine replaces the built-in family qwen3" in selection.notes


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"final_logit_softcapping": 30}, "final_logit_softcapping 30 is not supported"),
        ({"sliding_window": 8}, "set max_context to 8"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
    ],
)
def test_what_a_plugins_family_does_not_read_is_refused(example, tmp_path, setting, message):
    write_checkpoint("granite", tmp_path)
    edit_json(tmp_path / "config.json", **setting)
    with pytest.raises(core.ArchfitError, match=message):
        core.select_backends(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "extension", "message"),
    [
        (
            "model_families",
            "GRANITE, name='qwen3', describe=lambda c: 1 / 0",
            "family qwen3 failed",
        ),
        ("model_families", "GRANITE, name='qwen3', describe=lambda c: []", "not a Decoder"),
        ("quantization_readers", "READER, read=lambda *_: exit(2)", "reader int8 failed"),
        ("quantization_readers", "READER", "weight formats are .*, not 'int8'"),
    ],
)
def test_a_fault_in_a_family_or_reader_is_named(plug, editable, name, extension, message):
    plug("bad", hook(name, f"attrs.evolve({extension})"))
    edit_json(editable / "config.json", quantization_config={"quant_method": "int8"})
    with pytest.raises(core.ArchfitError, match=message):
        core.select_backends(editable, device="cpu")


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("{}", "spelling of layers.0.self_attn.q_proj failed with KeyError: 'codes'"),
        ("{'codes': Stored(m, (k, n))}", r"the shape \[128, 256\] and no conversion"),
    ],
)
def test_a_spelling_that_does_not_fit_the_format_is_refused(
    example, plug, editable, spelling, message
):
    scheme = f"Scheme(format='int8', spell=lambda m, n, k: {spelling})"
    reader = f"attrs.evolve(READER, name='bad', read=lambda *_: Quantization(default={scheme}))"
    plug("bad", hook("quantization_readers", reader))
    edit_json(editable / "config.json", quantization_config={"quant_method": "bad"})
    with pytest.raises(core.ArchfitError, match=message):
        core.select_backends(editable, device="cpu")


def respelled(plug, folder, codes, scales="Stored(f'{m}.weight_scale', (n,))"):
    """Makes the checkpoint one of a reader that spells the int8 format so."""
    spelling = f"lambda m, n, k: {{'codes': {codes}, 'scales': {scales}}}"
    scheme = f"Scheme(format='int8', spell={spelling})"
    read = f"lambda c, _: Quantization(default={scheme}, ignored=Modules(['lm_head'], c))"
    plug("other", hook("quantization_readers", f"attrs.evolve(READER, name='other', read={read})"))
    edit_json(folder / "config.json", quantization_config={"quant_method": "other"})


CODES = "Stored(f'{m}.weight', (n, k), torch.int8%s)"


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        ("lambda stack: stack.mT", "does not convert .*_proj.weight to the layout"),
        ("lambda stack: stack[:, 1:]", "does not convert .*_proj.weight to the layout"),
        ("lambda stack: 1 / 0", "converting .*_proj.weight failed with ZeroDivisionError"),
    ],
)
def test_a_wrong_conversion_is_refused(example, plug, tmp_path, convert, message):
    folder, _ = quantized("granite", tmp_path)
    respelled(plug, folder, CODES % f", {convert}")
    with pytest.raises(core.ArchfitError, match=message):
        core.LLM(folder, device="cpu")


@pytest.mark.parametrize(
    ("codes", "rows_of_a_scale", "sizes"),
    [
        (CODES % "", 16, "1, 2, 4"),
        (CODES % "", 32, "1, 2"),  # a quarter of the MLP's 192 rows ends inside a block
        (CODES % "", 48, "1"),  # half of the 128 rows of q does, in two of its three blocks
        ("Stored(f'{m}.weight', (n * k,), torch.int8, torch.clone)", 1, "1"),
    ],
)
def test_a_split_that_is_no_slice_of_the_stored_tensors_is_refused(
    example, plug, tmp_path, codes, rows_of_a_scale, sizes
):
    write_checkpoint("granite", tmp_path)
    scales = f"Stored(f'{{m}}.weight_scale', (-(-n // {rows_of_a_scale}),), None, torch.clone)"
    respelled(plug, tmp_path, codes, scales)
    with pytest.raises(core.ArchfitError, match=f"tensor_parallel: {sizes}$"):
        core.select_backends(tmp_path, device="h100", tensor_parallel=8)


def test_a_format_of_large_blocks_gets_requests_that_it_can_hold(plug, cache, trials):
    plug("large", hook("weight_formats", "attrs.evolve(INT8, input_multiple=768)"))
    check(device="cpu")
    assert {job.request.intermediate for job in trials if job.request.op == "moe"} == {256, 768}
    assert any("in_features=768" in case.name for case in testing.cases("reference.torch"))


def test_an_unquantized_checkpoint_is_shown_to_no_reader(plug, editable):
    plug("eager", hook("quantization_readers", "attrs.evolve(READER, recognizes=lambda s: 1 / 0)"))
    assert core.select_backends(editable, device="cpu").model.head.request.format == "dense"


def test_a_family_that_does_not_read_norm_topk_prob_must_agree_with_it(plug, tmp_path):
    describe = "lambda c: Decoder.read(c, [[Attention.read(c), Moe.read(c)]])"
    plug(
        "mine",
        hook("model_families", f"attrs.evolve(GRANITE, name='qwen3_moe', describe={describe})"),
    )
    write_checkpoint("qwen3_moe", tmp_path)
    with pytest.raises(core.ArchfitError, match="norm_topk_prob False is not supported"):
        core.select_backends(tmp_path, device="cpu")
    edit_json(tmp_path / "config.json", norm_topk_prob=True)
    assert core.select_backends(tmp_path, device="cpu").experts


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_format_may_store_its_tensors_in_any_dtype(tmp_path, dtype):
    values = torch.tensor([[1.0, 2.0], [4.0, 64.0]])
    field, stored = Field((2, 2), dtype, (1, 2)), Stored("codes", (2, 2), dtype)

    def read():
        save_file({"codes": values.to(dtype)}, tmp_path / "model.safetensors")
        tensors = CheckpointTensors(Repository("it", tmp_path))
        parameter = Parameter(field, lambda is_stored: [stored], quantized=True)
        return Reader(tensors, ReferenceLoad(), values.device)(parameter)

    assert torch.equal(read().float(), values)
    assert field.random(values.device).dtype == dtype
    if dtype.is_floating_point:
        values[1, 0] = torch.nan
        with pytest.raises(core.ArchfitError, match="holds a NaN"):
            read()


def test_a_plugin_that_is_reinstalled_is_seen_at_once(plug, tmp_path):
    site = plug("mine", hook("model_families", "GRANITE"))
    assert [p.extensions for p in discover("mine")[1:]] == [["family granite"]]
    (site / "fake_mine-1.0.dist-info").rename(tmp_path / "removed")
    assert not discover("mine")[1:]
    install(site, "mine", hook("weight_formats", "INT8"))
    importlib.invalidate_caches()
    assert [p.extensions for p in discover("mine")[1:]] == [["format int8"]]
