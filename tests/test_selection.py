"""Verdicts, priorities, forcing, graphs, and building what was chosen."""

import json
import subprocess
import sys

import attrs
import pytest
import torch

import core
from core import ops
from core.cuda import qpn
from core.device import Target
from support import described_gpu, relative_error
from support.fake_plugins import offering
from support.models import oracle_logits, random_tokens

GEMM = ops.GemmRequest(dtype="float16", in_features=64, out_features=32, max_rows=8)
RTX_5070 = described_gpu((12, 0), gib=11.9, shared_memory=101_376, multiprocessors=48)


def choice_for(request=GEMM, device=RTX_5070, **keywords):
    selection = core.select_backends(requests=[request], device=device, **keywords)
    return selection.to_dict()["choices"][0]


def reasons(choice):
    return {rejection["backend"]: rejection["reasons"] for rejection in choice["rejected"]}


def winners(selection):
    return {choice["op"]: choice["backend"] for choice in selection.to_dict()["choices"]}


@pytest.mark.parametrize(
    ("target", "reached"),
    [
        ("sm_100", [(10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]),
        ("sm_90a", [(9, 0)]),
        ("sm_120a", [(12, 0)]),
        ("sm_100f", [(10, 0), (10, 3)]),
        ("sm_121f", [(12, 1)]),
        ("cpu", [None]),
    ],
)
def test_targets_follow_nvidias_rules(target, reached):
    cards = [None, (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]
    assert [cc for cc in cards if Target.parse(target).reaches(described_gpu(cc))] == reached


def test_every_reason_is_kept(plug):
    hopeless = """backend(
        targets=["sm_80"], excluded=["sm_120f"], shared_memory=147456, capturable=False,
        requires=["torch<1", "not-a-thing"], dtypes=["bfloat16"], max_rows=1,
        limits=lambda request, device: [f"dislikes K={request.in_features}"],
    )"""
    plug("fussy", offering(hopeless))
    choice = choice_for(device=attrs.evolve(RTX_5070, index=0), verify="never")
    version = torch.__version__.split("+")[0]
    found = [reason.split("+")[0] for reason in reasons(choice)["fussy.fast"]]
    assert found == [
        "excludes sm_120f",
        "needs 144.00 KiB of shared memory, and the device has 99.00 KiB",
        f"needs torch<1, not {version}",
        "needs not-a-thing, which is not installed",
        "takes bfloat16, not float16",
        "takes a batch of at most 1 rows, not 8",
        "cannot be captured in a CUDA graph",
        "dislikes K=64",
    ]


@pytest.mark.parametrize(
    ("declared", "reason"),
    [
        ("targets=['sm_90a']", "needs sm_90a, not sm_120"),
        ("formats=['int4']", "takes int4 weights, not dense"),
    ],
)
def test_a_toolchain_that_cannot_help_is_not_loaded(plug, monkeypatch, declared, reason):
    monkeypatch.setattr("core.cuda.compiler.version", lambda: pytest.fail("NVRTC was loaded"))
    plug("other", offering(f"backend(requires=['nvrtc>=99'], {declared})"))
    choice = choice_for(device=attrs.evolve(RTX_5070, index=0), verify="never")
    assert reasons(choice)["other.fast"] == [reason]


@pytest.mark.parametrize("field", ["limits", "workspace", "weight_bytes"])
def test_a_declaration_that_raises_is_a_rejection(plug, field):
    plug("buggy", offering(f"backend({field}=lambda request, device: 1 / 0)"))
    assert "ZeroDivisionError" in reasons(choice_for())["buggy.fast"][0]


def test_on_some_targets_a_backend_waits_to_be_forced(plug):
    plug("shy", offering("backend(only_forced_on=['sm_80'])"))
    assert choice_for(device="t4")["backend"] == "shy.fast"
    assert choice_for(force="shy")["backend"] == "shy.fast"
    choice = choice_for()
    assert reasons(choice)["shy.fast"] == ["is taken on sm_120 only when forced"]
    assert choice["why"] == "the highest-priority backend that can run it unforced"


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is installed only on Linux")
def test_without_a_c_compiler_triton_backends_stand_back(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    choice = choice_for(device=attrs.evolve(RTX_5070, index=0), verify="never")
    assert choice["backend"] == "dense.cublas"
    assert "C compiler" in reasons(choice)["dense.fused"][0]


@pytest.mark.gpu
def test_a_kernel_that_fails_at_its_first_launch_is_an_archfit_error(plug, hybrid):
    plug("late", offering("backend(build=lambda *_: lambda x, residual=None: 1 / 0)"))
    with pytest.raises(core.ArchfitError, match=r"failed to start \(ZeroDivisionError"):
        core.LLM(hybrid)


def test_priority_wins_and_ties_go_by_name(plug):
    plug("b", offering("backend('x')", "backend('low', priority=999)"))
    plug("a", offering("backend('z')", "backend('y')"))
    choice = choice_for()
    assert choice["backend"] == "a.y"
    assert reasons(choice)["b.low"] == ["outranked by a.y"]


def test_selection_is_per_layer(plug):
    plug(
        "even", offering("backend(limits=lambda r, d: ['needs an even N'] * (r.out_features % 2))")
    )
    odd = ops.GemmRequest(dtype="float16", in_features=64, out_features=33)
    choices = core.select_backends(requests=[GEMM, odd], device="cpu").to_dict()["choices"]
    assert [choice["plugin"] for choice in choices[:2]] == ["even", "reference"]


def test_a_forced_backend_passes_the_same_test(plug):
    plug("some", offering("backend('low', priority=-1)", "backend('old', targets=['sm_70a'])"))
    assert choice_for(force={"gemm": "some"})["backend"] == "some.low"
    with pytest.raises(core.ArchfitError, match=r"(?s)some.old was forced.*needs sm_70a"):
        choice_for(force={"gemm": "some.old"})


def test_forcing_applies_to_the_formats_a_backend_takes(plug):
    plug("quant", offering("backend(formats=['int4'])"))
    assert choice_for(device="cpu", force={"gemm": "quant"})["plugin"] == "reference"


def test_with_no_backend_the_error_shows_every_candidate():
    request = ops.GemmRequest(dtype="float16", in_features=8, out_features=8, format="int3")
    with pytest.raises(core.ArchfitError, match=r"(?s)int3.*dense\.fused.*reference\.torch"):
        choice_for(request)


def test_graphs_are_preferred_insisted_on_or_dropped(plug, tiny, caplog, monkeypatch):
    plug("eager", offering("backend(capturable=False)"))
    assert choice_for()["plugin"] == "dense"
    assert choice_for(cuda_graphs=False)["plugin"] == "eager"

    folder = tiny("qwen3_moe")[0]
    assert core.select_backends(folder, device=RTX_5070).cuda_graphs
    monkeypatch.setattr(qpn, "MOE", qpn.MOE | {"excluded": ["sm_75"]})
    selection = core.select_backends(folder, device="t4")  # No kernel is left for its experts.
    assert not selection.cuda_graphs
    assert "reference.torch (moe) cannot be captured" in caplog.text
    assert "moe falls back to the slow reference backend" in caplog.text
    with pytest.raises(core.ArchfitError, match=r"(?s)moe.*cannot be captured"):
        core.select_backends(folder, device="t4", cuda_graphs=True)


def test_our_plugins_serve_a_recent_card_and_stand_back_on_an_old_one(hybrid, caplog):
    selection = core.select_backends(hybrid, device=RTX_5070)
    assert winners(selection) == {
        "gemm": "dense.fused",
        "recurrence": "gdn.packed",
        "attention": "paged_attention.flash",
        "layer_ops": "dense.triton",
        "sampling": "sampling.radix",
        "load": "direct_load.ring",
    }
    assert selection.cuda_graphs
    assert not caplog.text
    assert json.loads(json.dumps(selection.to_dict()))["model"]["dtype"] == "bfloat16"

    v100 = described_gpu((7, 0), shared_memory=98_304)
    assert winners(core.select_backends(hybrid, device=v100))["gemm"] == "dense.cublas"
    assert "running in float16" in caplog.text
    with pytest.raises(core.ArchfitError, match="sm_70 has no bfloat16"):
        core.select_backends(hybrid, device=v100, dtype="bfloat16")
    with pytest.raises(core.ArchfitError, match="only a description"):
        core.LLM(hybrid, device=v100)


def test_core_wraps_a_gemm_that_fuses_nothing(plug, tiny):
    plug("plain", offering("backend()"))
    folder, oracle = tiny("llama")
    tokens = random_tokens(20)
    with core.LLM(folder, device="cpu") as llm:
        assert winners(llm.selection)["gemm"] == "plain.fast"
        assert relative_error(llm.logits(tokens), oracle_logits(oracle, tokens)) < 1e-5


def test_core_wraps_an_attention_that_fuses_nothing(plug, tiny):
    source = """
from core.ops.attention import ReferenceAttention

def attend(request, weights, device):
    assert not (request.qk_norm or request.rotary_dim or request.gated or weights.frequencies)
    return ReferenceAttention(request)
"""
    plug("plain", source + offering("backend(build=attend)", hook="attention_backends"))
    folder, oracle = tiny("qwen3_5_text")
    tokens = random_tokens(20)
    with core.LLM(folder, device="cpu", force={"attention": "plain"}) as llm:
        assert relative_error(llm.logits(tokens), oracle_logits(oracle, tokens)) < 1e-5


def test_building_checks_the_weights_and_names_a_failing_backend(plug):
    def build(weight, request=GEMM):
        selection = core.select_backends(requests=[GEMM], device="cpu")
        return selection.build(request, ops.GemmWeights(ops.DenseWeight(weight)))

    weight, x = torch.randn(32, 64).half(), torch.randn(3, 64).half()
    assert relative_error(build(weight)(x), x.float() @ weight.float().T) < 1e-3
    for wrong, message in [
        (weight.T, r"shape \(32, 64\), not \(64, 32\)"),
        (weight.float(), "not torch.float32"),
        (weight.T.contiguous().T, "contiguous"),
        (weight.to("meta"), "is on meta"),
    ]:
        with pytest.raises(core.ArchfitError, match=message):
            build(wrong)
    with pytest.raises(core.ArchfitError, match="not among the requests"):
        build(weight, ops.GemmRequest(dtype="float16", in_features=64, out_features=32))
    plug("hollow", offering("backend(build='no_such_kernels:build')"))
    with pytest.raises(core.ArchfitError, match=r"hollow\.fast failed to build.*no_such_kernels"):
        build(weight)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device": "tpu"}, "not 'tpu'"),
        ({"device": "cuda:99"}, "cuda:99|NVIDIA driver|cuda-python"),
        ({"dtype": "int8"}, "not 'int8'"),
        ({"max_batch": 0}, "max_batch"),
        ({"max_context": "long"}, "max_context"),
        ({"memory_limit": "lots"}, "memory_limit"),
        ({"device": "cpu", "cuda_graphs": True}, "needs a GPU"),
        ({"cuda_graphs": "false"}, "cuda_graphs must be"),
        ({"verify": "yes"}, "verify must be"),
        ({"device": "gone.json"}, "gone.json cannot be read"),
        ({"force": {"matmul": "dense"}}, "the operations are"),
        ({"requests": ["gemm"]}, "core.ops requests"),
    ],
)
def test_bad_keywords_are_named(keywords, message):
    with pytest.raises(core.ArchfitError, match=message):
        core.select_backends(**keywords)


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_selecting_imports_neither_triton_nor_the_engine(hybrid):
    imported = run_python(f"""
import sys, core
core.select_backends(verify="never")
core.select_backends({str(hybrid)!r})
print([name for name in ("triton", "core.engine", "transformers") if name in sys.modules])
""")
    assert imported == "[]"


def test_the_cpu_needs_neither_triton_nor_cuda_python(hybrid):
    with core.LLM(hybrid, device="cpu") as llm:
        expected = llm.generate([[1, 2, 3]], 5)[0].token_ids
    assert f"cpu () {expected}" == run_python(f"""
import sys
sys.modules["triton"] = sys.modules["cuda"] = None
import core
from core.cuda import qpn
llm = core.LLM({str(hybrid)!r})
tokens = llm.generate([[1, 2, 3]], 5)[0].token_ids
print(llm.selection.device.arch, llm.selection.broken_plugins, tokens)
""")


@pytest.mark.gpu
def test_detection_agrees_with_torch():
    device, known = core.select_backends().device, torch.cuda.get_device_properties(0)
    assert (device.name, device.capability) == (known.name, (known.major, known.minor))
    assert device.multiprocessors == known.multi_processor_count
    assert device.shared_memory == known.shared_memory_per_block_optin
    assert 0 < device.available_bytes <= device.total_bytes == known.total_memory
