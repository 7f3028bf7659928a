"""The benchmarks: their rooflines, their timing, and runs at tiny sizes."""

import json
import math
import pkgutil
import sys
from functools import partial
from types import SimpleNamespace

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import core
from benchmarks import end_to_end, kernels
from benchmarks.common import timing
from benchmarks.common.context import TINY, Context
from benchmarks.common.peers import OURS, Comparison, Implementation, check_and_time, copies_for
from benchmarks.common.results import Results
from benchmarks.common.runner import SECTIONS, run_sections
from benchmarks.end_to_end import portable, sampling, server
from benchmarks.kernels import attention, gdn, gemm_4bit, gemm_fp8, mamba2, moe
from core.cli.bench.roofline import decode_bytes, prefill_flops
from core.cli.bench.workload import Workload
from core.device import resolve_device
from support import ROOT
from support.benchmarks import figure, main
from support.models import write_config

CPU, _ = resolve_device("cpu")


def model_of(name):
    return core.select_backends(ROOT / "benchmarks/configs" / name, device="h200").model


def test_the_4b_roofline_is_what_one_counts_by_hand():
    model, work = model_of("Qwen3.5-4B"), Workload(128, 1024, 128)
    mlp, head = 3 * 2560 * 9216, 2560 * 248320
    recurrent = 2560 * (8192 + 4096 + 32 + 32) + 4096 * 2560
    attending = 2560 * (2 * 4096 + 1024 + 1024) + 4096 * 2560
    gemms = 31 * mlp + 24 * recurrent + 8 * attending
    causal = 8 * 16 * 2 * 256 * sum(range(1, 1025))
    assert prefill_flops(model, work) == 128 * 2 * (1024 * gemms + causal + mlp + head)

    kv = 8 * 2 * 4 * 256 * 2 * sum(range(1025, 1152))
    state = 24 * (2 * 4 * 32 * 128 * 128 + 2 * 4 * 8192)
    weights = 8_411_505_664
    assert decode_bytes(model, work, 32) == 4 * 127 * weights + 128 * (kv + 127 * state)


def test_prefill_counts_only_the_experts_used():
    experts = (8 + 1) * 3 * 2048 * 512 + 2048 * (256 + 1)
    recurrent = 2048 * (8192 + 4096 + 32 + 32) + 4096 * 2048
    attending = 2048 * (2 * 4096 + 512 + 512) + 4096 * 2048 + 16 * 2 * 256
    products = 40 * experts + 30 * recurrent + 10 * attending + 2048 * 248320
    assert prefill_flops(model_of("Qwen3.5-35B-A3B"), Workload(1, 1, 2)) == 2 * products


def test_the_sampling_benchmark_runs_every_case(tmp_path, capsys):
    config = json.loads((TINY / "config.json").read_text()) | {"vocab_size": 600}
    sampling.main(write_config(tmp_path, config), batches=[2], tokens=3, rounds=1)
    assert capsys.readouterr().out.count("of greedy") == len(sampling.CASES) * len(sampling.GAINS)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Llama-3.1-8B-AWQ", "Qwen3.6-35B-A3B-NVFP4"])
def test_the_portable_benchmark_runs_what_an_rtx_card_gets(name):
    def winners(**keywords):
        selection = core.select_backends(TINY.with_name(name), max_batch=1, **keywords)
        return {choice.winner.name for choice in selection.choices.values()}

    force = portable.portable_for(TINY.with_name(name))
    assert winners(device="h200", force=force) == winners(device="rtx4090")


def test_the_server_benchmark_runs_every_case(capsys, monkeypatch):
    """A server would change this process's switch interval and garbage collector."""
    monkeypatch.setattr("core.server.process._favor_latency", lambda: None)
    sizes = {"input_tokens": 9, "output_tokens": 9, "shapes": [(3, 2), (2, 3)]}
    server.main(TINY, clients=[1, 2], **sizes, rounds=1, max_context=64)
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in lines if line.endswith("% of generate")] == [
        "4 x (3 in, 2 out), 1 at a time",
        "2 x (3 in, 2 out), 2 at a time",
        "4 x (2 in, 3 out), 1 at a time",
        "2 x (2 in, 3 out), 2 at a time",
    ]


def test_every_benchmark_is_a_section_or_a_script():
    in_sections = {pkgutil.resolve_name(f"benchmarks.{f}").__module__ for f in SECTIONS.values()}
    for package in (kernels, end_to_end):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            docstring = pkgutil.resolve_name(found.name).__doc__
            assert found.name in in_sections or f"python -m {found.name}" in docstring


@pytest.fixture
def run(tmp_path):
    """Runs sections on the CPU, and gives them as the file has them."""

    def run(*names):
        run_sections(names, CPU, tmp_path / "out.json", quick=True)
        return Results.read(tmp_path / "out.json").sections

    return run


def test_nothing_loads_a_kernel_before_the_soak(run, monkeypatch):
    monkeypatch.setattr(
        "benchmarks.common.runner._run_section", lambda name, *_: order.append(name)
    )
    order = []
    run(*reversed(SECTIONS))
    assert order[0] == "soak"


@pytest.mark.parametrize("fails", [False, True])
def test_a_failure_loses_no_figure_and_shows_in_the_status(monkeypatch, tmp_path, fails):
    out = tmp_path / "out.json"

    def first(context):
        yield figure("first")
        assert list(Results.read(out).figures) == ["first"]
        if fails:
            raise RuntimeError("it broke")

    monkeypatch.setattr(gdn, "run_prefill", first)
    monkeypatch.setattr(attention, "run", lambda context: [figure("second")])
    monkeypatch.setattr("benchmarks.__main__.resolve_device", lambda name: (CPU, []))
    assert main(["run", "--json", str(out), "--only", "attention", "gdn_prefill"]) == fails
    results = Results.read(out)
    assert list(results.figures) == ["first", "second"]
    assert results.sections["gdn_prefill"].error == ("RuntimeError: it broke" if fails else None)
    assert results.versions["torch"] in torch.__version__
    if fails:
        with pytest.raises(core.ArchfitError, match="gdn_prefill failed"):
            main(["chart", str(out), "--svg", str(tmp_path / "out.svg")])


def test_an_unknown_section_and_a_missing_peer_are_named(run, monkeypatch):
    with pytest.raises(core.ArchfitError, match="no section 'decoding'"):
        run("decoding")
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert "install fla-core" in run("gdn_decode")["gdn_decode"].error


@pytest.mark.parametrize(("method", "setup"), [("graph", "aab"), ("eager", "")])
def test_bursts_take_turns_and_only_their_calls_are_timed(monkeypatch, method, setup):
    order, clock = [], SimpleNamespace(now=0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)

    def call(name, seconds):
        order.append(name)
        clock.now += seconds

    bursts = [[partial(call, "a", 1), partial(call, "a", 3)], [partial(call, "b", 5)]]
    before = partial(call, "-", 100)
    samples = timing.time_calls(bursts, CPU, method, rounds=2, warm_up=1, before=before)
    assert samples == [[2, 2], [5, 5]]
    assert "".join(order) == setup + "-aab" * 3


def test_implementations_take_turns_and_the_fastest_peer_counts():
    order, one = [], torch.ones(1)
    both = {n: Implementation([partial(order.append, n)], lambda _: [one]) for n in (OURS, "peer")}
    check_and_time(both, [one], CPU)
    assert order[-8:] == [OURS, OURS, "peer", "peer"] * 2
    assert Comparison({OURS: 2.0, "slow": 9.0, "fast": 3.0}, errors={}).speed_up == 1.5
    assert len(copies_for(torch.empty(33_000_000, dtype=torch.uint8))) == 13


@pytest.mark.parametrize("wrong", [1.1, math.nan])
def test_a_wrong_result_is_not_timed(wrong):
    peers = {"peer": Implementation([lambda: torch.full((4,), wrong)])}
    with pytest.raises(core.ArchfitError, match="peer is wrong"):
        check_and_time(peers, [torch.ones(4)], CPU)


def delta_rule(q, k, v, g, beta, state_v_first, initial_state=None, cu_seqlens=None, **_):
    """With fla-core's arguments and layouts."""
    if cu_seqlens is not None:
        q, k, v, g, beta = (
            x[0].unflatten(0, (len(cu_seqlens) - 1, -1)) for x in (q, k, v, g, beta)
        )
    q, k = (F.normalize(x.float(), dim=-1).repeat_interleave(2, dim=2) for x in (q, k))
    state = torch.zeros(len(v), v.shape[2], v.shape[3], k.shape[3])
    if initial_state is not None:
        state = initial_state if state_v_first else initial_state.mT
    reads = []
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        surprise = v[:, t, ..., None] - state @ k[:, t, ..., None]
        state = state + beta[:, t, :, None, None] * surprise * k[:, t, :, None]
        reads.append((state @ q[:, t, ..., None])[..., 0] * k.shape[3] ** -0.5)
    return torch.stack(reads, 1), state if state_v_first else state.mT


def paged_attention(q, keys, values, indptr, indices, sm_scale, **_):
    """With freetoken's arguments and layouts."""
    tokens = indices.view(len(indptr) - 1, -1)
    k, v = (cache[tokens].transpose(1, 2) for cache in (keys, values))
    return F.scaled_dot_product_attention(q[:, :, None], k, v, scale=sm_scale, enable_gqa=True)


@pytest.fixture
def briefly(monkeypatch):
    """Time one round over the fewest copies of the data."""
    monkeypatch.setattr(timing, "ROTATED_BYTES", 1)
    monkeypatch.setitem(timing.time_calls.__kwdefaults__, "rounds", 1)


def test_the_comparisons_give_every_implementation_the_same_work(run, briefly, monkeypatch):
    rules = dict.fromkeys(
        ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"], delta_rule
    )
    freetoken = SimpleNamespace(decode_paged_attention=paged_attention)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(**rules))
    monkeypatch.setitem(sys.modules, "freetoken.kernel.triton.attention", freetoken)
    monkeypatch.setattr(gdn, "LAYER", attrs.evolve(gdn.LAYER, key_heads=2, value_heads=4))
    narrow = core.ops.AttentionRequest(
        dtype="bfloat16", heads=4, kv_heads=2, head_dim=32, max_context=64
    )
    monkeypatch.setattr(attention, "LAYERS", [narrow])
    monkeypatch.setattr(gdn, "PREFILLS", [(3, 5)])
    monkeypatch.setattr(gdn, "DECODE_BATCHES", [3])
    monkeypatch.setattr(attention, "STEPS", [(3, 32)])
    on_cpu = {name: (SDPBackend.MATH, fold) for name, (_, fold) in attention.SDPA.items()}
    monkeypatch.setattr(attention, "SDPA", on_cpu)
    sections = run("gdn_prefill", "gdn_decode", "attention").values()
    assert [(s.error, len(s.figures)) for s in sections] == [(None, 1)] * 3


@pytest.fixture
def on_references(briefly, monkeypatch):
    """The scripts force backends that need a GPU. Here the references run in their place."""
    select = core.select_backends
    monkeypatch.setattr(core, "select_backends", lambda force, **keywords: select(**keywords))


def test_the_4_bit_gemms_are_checked_and_compared(on_references, monkeypatch, capsys):
    def peer(request, weight):
        return lambda: partial(F.linear, weight=weight.dequantize().bfloat16())

    monkeypatch.setattr(gemm_4bit, "PEERS", {"int4": {"a": peer}, "nvfp4": {"b": peer}})
    gemm_4bit.main(CPU, ["int4", "nvfp4"], [(8, 128), (16, 128)], [65, 66], peers=True)
    out = capsys.readouterr().out
    assert (out.count(": archfit "), out.count("x the faster peer")) == (8, 4)


def test_the_fp8_gemms_have_a_figure_for_each_contender(on_references, monkeypatch, capsys):
    monkeypatch.setattr(gemm_fp8, "MODELS", {"tiny": [(128, 128, {"residual": True})]})
    monkeypatch.setattr(gemm_fp8, "ROTATED_BYTES", 2 * 128 * 128)
    gemm_fp8.main(CPU, [1, 3], ["tiny"])
    cells = [line.count(" / ") + 1 for line in capsys.readouterr().out.splitlines()]
    assert cells == [len(gemm_fp8.CONTENDERS)] * 3 + [len(gemm_fp8.CONTENDERS) - 1] * 2


def test_quantized_experts_are_compared_with_dense_ones(on_references, monkeypatch, capsys):
    small = attrs.evolve(moe.REQUEST, hidden=128, intermediate=128, experts=2, top_k=1)
    monkeypatch.setattr(moe, "REQUEST", small)
    moe.main(CPU, ["dense", "int4"], [16], peers=False)
    rows = [line[:20].strip() for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == ["dense", "int4", "dense over this"]


def test_a_whole_moe_block_has_a_figure_for_each_size(on_references, monkeypatch, capsys):
    small = attrs.evolve(moe.REQUEST, hidden=128, intermediate=128, experts=2, top_k=1)
    monkeypatch.setattr(moe, "BLOCK_EXPERTS", small)
    moe.main(CPU, ["int4"], [1, 16], peers=False, block=True)
    name, *cells = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, len(cells)) == ("int4", 2)


def test_the_mamba_2_layer_has_a_figure_for_each_step(briefly, monkeypatch, capsys):
    monkeypatch.setattr(mamba2, "STEPS", {"decode": [1, 1], "mixed": [1, 3]})
    mamba2.main(CPU, heads=8)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [(name, float(time) > 0) for name, time in rows] == [("decode", True), ("mixed", True)]


def test_the_whole_model_sections_run(run, monkeypatch, hybrid):
    monkeypatch.setattr("benchmarks.common.context.TINY", hybrid)
    monkeypatch.setattr("benchmarks.end_to_end.decode._BATCHES", {"Qwen3.5-4B": (1, 3)})
    monkeypatch.setattr("benchmarks.end_to_end.scaling.BATCHES", (1,))
    monkeypatch.setattr("benchmarks.end_to_end.scaling._ROUNDS", 1)
    monkeypatch.setattr(Context, "matmul_rate", 1e11)
    sections = run("decode:Qwen3.5-4B", "serving", "scaling", "startup")
    assert [s.error for s in sections.values()] == [None] * 4
    decodes, _, [queue, *contexts], [start] = (s.figures for s in sections.values())

    assert [each.details["decode_batch"] for each in decodes] == [1, 3]
    assert decodes[0].configuration["config"] == json.loads((hybrid / "config.json").read_text())
    assert queue.details["tenfold"]["prefill_flops"] == 10 * queue.details["base"]["prefill_flops"]
    for each in contexts:
        base, tenfold = each.details.values()
        slower, more = (tenfold[key] / base[key] for key in ("time_per_token_s", "bytes_per_step"))
        assert more > 1
        assert each.value == pytest.approx(slower / more)
    phases = start.details["phases_s"]
    assert list(phases) == ["imports", "selection", "load", "graphs and warm-up", "first token"]
    assert min(phases.values()) > 0
