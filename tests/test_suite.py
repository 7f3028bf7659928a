"""The benchmark suite: its rooflines, its file, and its sections at tiny sizes."""

import importlib.util
import json
import math
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import core
from benchmarks import timing
from benchmarks.suite import SECTIONS, attention, decode, gdn, gdn_decode, gdn_prefill
from benchmarks.suite.__main__ import main
from benchmarks.suite.contest import OURS, Outcome, Side, contest, copies_for
from benchmarks.suite.figure import Figure
from benchmarks.suite.results import Results, Section, merge
from benchmarks.suite.runner import run_sections
from core.cli.bench.roofline import decode_bytes, prefill_flops
from core.cli.bench.workload import Workload
from core.device import resolve_device
from support import ROOT

CPU, _ = resolve_device("cpu")


def model_of(name):
    return core.select_backends(ROOT / "benchmarks/configs" / name, device="h200").model


def test_the_4b_roofline_is_what_one_counts_by_hand():
    model, work = model_of("Qwen3.5-4B"), Workload(128, 1024, 128)
    mlp, head = 3 * 2560 * 9216, 2560 * 248320
    recurrent = 2560 * (8192 + 4096 + 32 + 32) + 4096 * 2560
    attending = 2560 * (2 * 4096 + 1024 + 1024) + 4096 * 2560
    gemms = 32 * mlp + 24 * recurrent + 8 * attending
    causal = 8 * 16 * 2 * 256 * sum(range(1, 1025))
    assert prefill_flops(model, work) == 128 * 2 * (1024 * gemms + causal + head)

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


def figure(name="speed", value=0.8, **changes):
    fields = {"unit": "share", "bar": 0.75, "higher_is_better": True}
    fields["configuration"] = {"batch": 1, "config": {"hidden_size": 64}}
    return Figure(name=name, value=value, **fields | changes)


@pytest.fixture
def saved(tmp_path):
    """Writes a run with a section for each figure, and gives its path."""

    def save(*figures, **changes):
        fields = {"card": {"name": "H200"}, "driver": "1", "versions": {}, "commit": "abc"}
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        sections = {each.name: Section(figures=[each]) for each in figures}
        Results(sections=sections, **fields | changes).write(path)
        return str(path)

    return save


def test_compare_shows_what_changed(saved, capsys):
    main(["compare", saved(figure(), figure("old")), saved(figure(value=0.7), commit="def")])
    assert capsys.readouterr().out.splitlines() == [
        "commit is abc and then def",
        "speed: 80.0% -> 70.0%",
        "old: 80.0% -> not run",
    ]


@pytest.mark.parametrize(
    ("other", "changes", "message"),
    [
        (figure(), {"card": {"name": "H100"}}, "the card's name is H200 and then H100"),
        (figure(configuration={"batch": 2}), {}, "in 'speed', batch is 1 and then 2"),
        (
            figure(configuration={"batch": 1, "config": {"hidden_size": 32}}),
            {},
            "config.hidden_size is 64 and then 32",
        ),
        (figure("another"), {}, "no figure in common"),
    ],
)
def test_compare_refuses_other_configurations(saved, other, changes, message):
    with pytest.raises(core.ArchfitError, match=message):
        main(["compare", saved(figure()), saved(other, **changes)])


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 9}', "has format 9"), ("[]", "cannot read"), ("{", "cannot read")],
)
def test_other_files_are_refused(tmp_path, text, message):
    (path := tmp_path / "run.json").write_text(text)
    with pytest.raises(core.ArchfitError, match=message):
        Results.read(path)


@pytest.mark.parametrize(
    ("intact", "damaged"),
    [
        ('"value": 0.8', '"value": null'),
        ('"bar": 0.75', '"bar": "high"'),
        ('"versions": {}', '"versions": 3'),
        ('"name": "H200"', '"other": "H200"'),
    ],
)
def test_a_damaged_field_is_refused(saved, intact, damaged):
    path = Path(saved(figure()))
    path.write_text(path.read_text().replace(intact, damaged))
    with pytest.raises(core.ArchfitError, match=path.name):
        Results.read(path)


def test_a_part_may_lack_a_peer_but_not_have_another_version(saved):
    bare, old, new = (
        Results.read(Path(saved(versions=versions))) for versions in ({}, {"a": "1"}, {"a": "2"})
    )
    assert merge([bare, old, bare]).versions == {"a": "1"}
    with pytest.raises(core.ArchfitError, match="a is 1 and then 2"):
        merge([old, bare, new])


def test_parts_of_one_run_merge_into_one_chart(saved, tmp_path):
    lower = partial(figure, unit="s", higher_is_better=False)
    parts = [
        saved(figure(value=0.1), lower("start <s>", 20, bar=10)),
        saved(figure(value=0.9), lower("quick", 1, bar=8), lower("leak", 0, bar=0, unit="MiB")),
    ]
    merged, svg = str(tmp_path / "all.json"), str(tmp_path / "all.svg")
    main(["merge", *parts, "--json", merged])
    main(["chart", merged, "--svg", svg])
    drawing = ElementTree.parse(svg).getroot()
    widths = [float(row.get("width")) for row in drawing.findall("{*}rect")]
    assert [2 * width / widths[2] for width in widths] == [1.2, 0.5, 2]
    assert len(drawing.findall("{*}circle")) == 1
    assert {"start <s>", "20 s, bar 10 s: missed", "90.0%, bar 75.0%"} < set(drawing.itertext())
    with pytest.raises(core.ArchfitError, match="commit is abc and then def"):
        main(["merge", parts[0], saved(figure("later"), commit="def"), "--json", merged])


def test_every_section_has_a_module():
    for name in SECTIONS:
        assert importlib.util.find_spec(f"benchmarks.suite.{name.split(':')[0]}")


@pytest.fixture
def run(tmp_path):
    """Runs sections on the CPU, and gives them as the file has them."""

    def run(*names):
        run_sections(names, CPU, tmp_path / "out.json")
        return Results.read(tmp_path / "out.json").sections

    return run


def test_nothing_loads_a_kernel_before_the_soak(run, monkeypatch):
    monkeypatch.setattr("benchmarks.suite.runner._run_section", lambda name, *_: order.append(name))
    order = []
    run(*reversed(SECTIONS))
    assert order[0] == "soak"


@pytest.mark.parametrize(("value", "fails", "status"), [(0.8, 0, 0), (0.7, 0, 1), (0.8, 1, 1)])
def test_a_failure_loses_no_figure_and_shows_in_the_status(
    monkeypatch, tmp_path, value, fails, status
):
    out = tmp_path / "out.json"

    def first(context):
        yield figure("first")
        assert list(Results.read(out).figures) == ["first"]
        if fails:
            raise RuntimeError("it broke")

    monkeypatch.setattr(gdn_prefill, "run", first)
    monkeypatch.setattr(attention, "run", lambda context: [figure("second", value)])
    monkeypatch.setattr("benchmarks.suite.__main__.resolve_device", lambda name: (CPU, []))
    assert main(["run", "--json", str(out), "--only", "attention", "gdn_prefill"]) == status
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


def test_sides_take_turns_and_the_fastest_peer_counts():
    order, one = [], torch.ones(1)
    sides = {n: Side([lambda n=n: order.append(n)], lambda _: [one]) for n in (OURS, "peer")}
    contest(sides, [one], CPU)
    assert order[-8:] == [OURS, OURS, "peer", "peer"] * 2
    assert Outcome({OURS: 2.0, "slow": 9.0, "fast": 3.0}, errors={}).speed_up == 1.5
    assert len(copies_for(torch.empty(33_000_000, dtype=torch.uint8))) == 13


@pytest.mark.parametrize("wrong", [1.1, math.nan])
def test_a_wrong_side_is_not_timed(wrong):
    sides = {"peer": Side([lambda: torch.full((4,), wrong)], lambda out: [out])}
    with pytest.raises(core.ArchfitError, match="peer is wrong"):
        contest(sides, [torch.ones(4)], CPU)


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


def test_the_comparisons_give_every_side_the_same_work(run, monkeypatch):
    rules = dict.fromkeys(
        ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"], delta_rule
    )
    freetoken = SimpleNamespace(decode_paged_attention=paged_attention)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(**rules))
    monkeypatch.setitem(sys.modules, "freetoken.kernel.triton.attention", freetoken)
    monkeypatch.setattr(timing, "ROTATED_BYTES", 1)
    monkeypatch.setattr(timing, "REPLAYS", 1)
    monkeypatch.setattr(gdn, "LAYER", attrs.evolve(gdn.LAYER, key_heads=2, value_heads=4))
    monkeypatch.setattr(gdn_prefill, "BARS", {(1, 12): 1.5, (3, 5): 2.5})
    monkeypatch.setattr(gdn_decode, "BATCHES", [3])
    monkeypatch.setattr(attention, "STEPS", [(1, 64), (3, 32)])
    on_cpu = {name: (SDPBackend.MATH, fold) for name, (_, fold) in attention.SDPA.items()}
    monkeypatch.setattr(attention, "SDPA", on_cpu)
    sections = run("gdn_prefill", "gdn_decode", "attention").values()
    assert [(s.error, len(s.figures)) for s in sections] == [(None, 2), (None, 1), (None, 1)]


def test_the_whole_model_sections_run(run, monkeypatch, hybrid):
    work = Workload(requests=5, input_tokens=6, output_tokens=4)
    for name in ("decode", "serving", "scaling", "start"):
        monkeypatch.setattr(f"benchmarks.suite.{name}.WORK", work)
        monkeypatch.setattr(f"benchmarks.suite.{name}.QWEN_4B", hybrid, raising=False)
    monkeypatch.setattr("benchmarks.suite.scaling.QUEUE", 2)
    monkeypatch.setattr(decode, "CONFIGS", hybrid.parent)
    monkeypatch.setattr(decode, "BARS", {hybrid.name: {1: 0.75, 3: 0.72}})
    names = (f"decode:{hybrid.name}", "serving", "scaling", "start")
    monkeypatch.setattr("benchmarks.suite.runner.SECTIONS", names)
    sections = run("decode", *names[1:])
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
