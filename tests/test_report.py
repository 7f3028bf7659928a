"""`archfit report`: what it catches, what its file holds, and what a maintainer makes of it."""

import contextlib
import errno
import json
import logging
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import attrs
import pytest
import torch

import core
from core.cli.report import checks, draw, layers, pool
from core.device import PROFILES, resolve_device
from core.discovery.plugins import discover
from core.isolation import Child, ChildError, Hang, Phase
from core.tuning.document import Document
from core.units import GiB
from support import reports
from support import tunable as tunable_plugin
from support.fake_plugins import offering
from support.reports import outcomes, written
from support.rig import needs_nvrtc
from support.trials import UNTESTED, choice_for

in_empty_folder, unseen = reports.in_empty_folder, reports.unseen
really_timed = tunable_plugin.really_timed

FAULTY = (
    offering(
        "backend('right', priority=1001)",
        "backend('elsewhere', targets=['sm_70'])",
        *(
            f"backend({name!r}, build=spoiled({name}), only_forced_on=['cpu'])"
            for name in ("wrong", "racy", "segfaults", "exits", "hangs", "tells")
        ),
    )
    + """
import ctypes, getpass, itertools, os, platform, time

def spoiled(spoil):
    return lambda request, weights, device: (
        lambda x, residual=None: spoil(x @ weights.weight.values.T)
    )

runs = itertools.count(1)
wrong = lambda y: 1.1 * y
racy = lambda y: y if next(runs) % 150 else y.nextafter(2 * y)
segfaults = lambda y: ctypes.string_at(0)
exits = lambda y: os._exit(0)
hangs = lambda y: time.sleep(600)

def tells(y):
    home, who = os.path.expanduser("~"), f"{getpass.getuser()} on {platform.node()}"
    raise ValueError(f"no {home}/kernel.cu or /opt/vendor/lib.so for {who}, in {__file__}")
"""
)


def test_it_works_on_a_cpu(archfit, cache):
    status, out, _ = archfit("report", "--device", "cpu")
    report = written()
    assert (status, report["format_version"], report["complete"]) == (0, 1, True)
    assert {check["outcome"] for check in report["checks"]} == {"passed"}
    listed = {(entry["op"], entry["backend"]) for entry in report["checks"] + report["not_tried"]}
    assert listed == {(offer.op, offer.name) for plugin in discover() for offer in plugin.offers}
    assert {timed["op"] for timed in report["timings"]} == {
        "gemm",
        "moe",
        "attention",
        "recurrence",
    }
    assert all(timed["roofline"] > 0 for timed in report["timings"])
    assert report["versions"]["torch"] == torch.__version__
    assert set(report["seconds"]) == {"checks", "timings"}
    assert "dense.cublas            not tried: needs sm_70 or later" in out
    assert (os.listdir(), cache()) == (["archfit-report.json"], [])


def test_each_planted_fault_is_a_line_and_tells_nothing_private(archfit, plug, monkeypatch):
    site = plug("faulty", FAULTY)
    plug("broken", "raise OSError(__file__)")
    monkeypatch.setenv("ARCHFIT_VERIFY_TIMEOUT", "2")
    status, out, _ = archfit("report", "--device", "cpu", "--only", "faulty", "--only", "broken")
    report = written()
    found = outcomes(report)
    assert found.pop("faulty.right") == ("passed", None)
    expected = {
        "faulty.wrong": ("failed", "is off by 0.1"),
        "faulty.racy": ("failed", "repeats of 2 row(s) differ from the first run"),
        "faulty.segfaults": ("failed", "ended the process (SIGSEGV)"),
        "faulty.exits": ("failed", "ended the process (exit status 0)"),
        "faulty.hangs": ("hung", "hung for 2 s while running 1 row(s)"),
        "faulty.tells": ("failed", "no <path> or <path> for "),
    }
    assert set(found) == set(expected)
    for backend, (outcome, message) in expected.items():
        assert found[backend][0] == outcome
        assert message in found[backend][1]
        assert f"{backend:<23} FAILED" in out
    assert (status, report["complete"]) == (1, True)
    assert {timed["backend"] for timed in report["timings"]} == {"faulty.right"}
    assert [entry["backend"] for entry in report["not_tried"]] == ["faulty.elsewhere"]
    assert "broken plugin broken: OSError: <path>" in out
    text = Path("archfit-report.json").read_text()
    assert "/" not in text
    assert site.parent.name not in text

    _, out, _ = archfit("report", "--show", "archfit-report.json")
    assert "faulty.wrong            FAILED" in out


def test_a_report_becomes_a_run_cell(archfit, plug, trials, monkeypatch):
    """These are the steps of contributing.md."""
    site = plug("new", UNTESTED)
    assert choice_for()["verification"] == "verified"
    monkeypatch.setattr(Child, "call", lambda *_, on_step: None)
    archfit("report", "--device", "cpu", "--only", "new")
    advice = "new.fast (gemm) may add cpu to tested_on"
    assert f"{advice}\n" in archfit("report", "--show", "archfit-report.json")[1]

    crash = {"during": "timing new.fast", "message": "ended the process (SIGSEGV)"}
    Path("crashed.json").write_text(json.dumps(written() | {"faults": [crash]}))
    assert advice not in archfit("report", "--show", "crashed.json")[1]

    with monkeypatch.context() as patch:
        patch.setattr("core.cuda.__path__", [str(site)])  # The shared kernels count too.
        assert f"{advice}, but" in archfit("report", "--show", "archfit-report.json")[1]

    (module,) = site.glob("*.py")
    module.write_text(f"{UNTESTED}\n# changed")
    assert f"{advice}, but" in archfit("report", "--show", "archfit-report.json")[1]

    module.write_text(UNTESTED.replace("tested_on=[]", "tested_on=['cpu']"))
    monkeypatch.delitem(sys.modules, module.stem)
    assert advice not in archfit("report", "--show", "archfit-report.json")[1]
    assert choice_for()["verification"] == "tested"


def test_a_report_becomes_a_pinned_draw(archfit, really_timed, cache):
    """These are the steps of contributing.md."""
    really_timed.tactic_set = {"sources": [tunable_plugin.__file__]}  # as in the children
    status, out, _ = archfit("report", "--device", "cpu", "--only", "tunable")
    assert (status, "The draw has 7 plans of tunable.gemm" in out, cache()) == (0, True, [])
    assert sum(check.get("tactics", 0) for check in written()["checks"]) == 3

    draws = really_timed.folder / "draws"
    assert archfit("report", "--show", "archfit-report.json", "--export", draws)[0] == 0
    (exported,) = draws.glob("*.json")
    assert archfit("tune", "--verify", exported)[0] == 0
    request = core.ops.GemmRequest(**written()["draw"]["plans"][0]["request"], max_rows=64)
    plans = tunable_plugin.tuning_of(tunable_plugin.select(request))["plans"]
    assert (plans["pinned"], plans["missing"]) == (7, 0)


def test_a_tactic_that_the_tuner_would_avoid_is_a_failure(archfit, plug):
    source = tunable_plugin._SOURCE + "tunable.knobs = tunable.Knobs(times={'ok': 1, 'racy': 1})"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tunable_plugin, "knobs", tunable_plugin.knobs)
        plug("tunable", source)
        status, out, _ = archfit("report", "--device", "cpu", "--only", "tunable")
    assert (status, written()["draw"], written()["timings"]) == (1, None, [])
    assert "with Tactic(name='racy', warps=4), its result for 64 row(s) differs" in out


def test_no_earlier_report_is_replaced_and_a_bad_path_costs_no_work(archfit, unseen, monkeypatch):
    command = ["report", "--device", "cpu", "--only", "reference.emulated"]
    Path("archfit-report.json").write_text("earlier")
    for path, cause in [("archfit-report.json", "File exists"), ("no/folder.json", "No such file")]:
        status, _, err = archfit(*command, "--output", path)
        assert (status, f"cannot create {path}: {cause}" in err, unseen) == (2, True, [])
    assert "Attach archfit-report-2.json" in archfit(*command)[1]
    assert Path("archfit-report.json").read_text() == "earlier"
    monkeypatch.setenv("HOME", os.getcwd())
    archfit(*command, "--output=~/home.json")
    assert written("home.json")["complete"]


def test_a_full_disk_puts_the_report_on_standard_output(archfit, unseen, monkeypatch):
    def fail(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("core.cli.report.file.write_whole", fail)
    status, out, err = archfit("report", "--device", "cpu", "--only", "reference.emulated")
    assert (status, json.loads(out)["complete"], "on standard output" in err) == (2, True, True)


def test_ctrl_c_keeps_what_is_done(archfit, monkeypatch):
    calls = []

    def call(child, *_, on_step):
        calls.append(written())
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
            while child.is_wanted:
                time.sleep(0.01)
            raise ChildError("was interrupted", False)

    monkeypatch.setattr(Child, "call", call)
    monkeypatch.setattr(pool, "cores", lambda: 1)
    status, out, _ = archfit("report", "--device", "cpu")
    assert (status, "This report is incomplete" in out) == (130, True)
    for report in (calls[-1], written()):  # A kill would have left the first.
        found = Counter(check["outcome"] for check in report["checks"])
        assert (found["passed"], set(found), report["complete"]) == (
            2,
            {"passed", "skipped"},
            False,
        )


def test_only_what_may_be_the_machines_fault_gets_a_second_try(archfit, plug, monkeypatch):
    failures = {
        "some.short": [ChildError("no memory", False)],
        "some.slow": [Hang("slow start", Phase.OURS)],
        "some.racy": [ChildError("race", True)],
        "some.hangs": [Hang("hang", Phase.WAITING)],
        "some.large": [ChildError("no memory", False)] * 9,
    }
    plug("some", offering(*(f"backend({name.removeprefix('some.')!r})" for name in failures)))

    def call(child, function, check, *_, on_step):
        if left := failures.get(getattr(check, "backend", None)):
            raise left.pop()

    monkeypatch.setattr(Child, "call", call)
    monkeypatch.setattr(pool.Pool, "width", lambda self, check: 2)
    _, out, _ = archfit("report", "--device", "cpu", "--only", "some")
    assert outcomes(written()) == {
        "some.short": ("passed", None),
        "some.slow": ("passed", None),
        "some.racy": ("failed", "race"),
        "some.hangs": ("hung", "hang"),
        "some.large": ("unfinished", "no memory"),
    }
    assert f"{'some.large':<23} incomplete" in out


def test_graphs_are_captured_before_a_workspace_has_grown(plug, monkeypatch):
    """A graph that points to a workspace which a larger call then frees would go unnoticed."""
    plug("new", offering("backend()"))
    request, steps = core.ops.GemmRequest(in_features=8, out_features=8, dtype=torch.float16), []
    monkeypatch.setattr(checks, "on_device", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(checks, "check_capture", lambda trial: steps.append("capturing"))
    check = checks.Check("new.fast", attrs.evolve(request, max_rows=3), "calls")
    assert checks.run_check(lambda step, _: steps.append(step), check, PROFILES["h200"])["captured"]
    before = steps[: steps.index("capturing")]
    assert {step for step in before if step.startswith("running")} == {"running 1 row(s)"}


def test_a_warning_about_the_machine_is_no_fault_of_the_draw(really_timed, monkeypatch):
    def tune(*_):
        for text in ("compiled kernels cannot be kept", "tunable.gemm does without a tactic"):
            logging.getLogger("archfit").warning(text)
        return {}

    monkeypatch.setattr(draw, "_tune", tune)
    request = core.ops.GemmRequest(in_features=8, out_features=8, dtype=torch.float32)
    found = draw.tune_shape(print, "tunable.gemm", request, resolve_device("cpu")[0])
    assert found["faults"] == ["tunable.gemm does without a tactic"]


def test_a_senseless_declaration_is_a_line(archfit, plug, unseen):
    plug("odd", offering("backend(max_rows=-1)"))
    _, out, _ = archfit("report", "--device", "cpu", "--only", "odd")
    assert "not tried: takes a batch of at most -1 rows" in out


def test_a_rehearsal_says_so_and_has_no_timings_or_draw(archfit, unseen, monkeypatch):
    stand_in = attrs.evolve(PROFILES["h200"], index=0)
    monkeypatch.setattr("core.device.resolve.detect_gpu", lambda index: (stand_in, []))
    monkeypatch.setattr("core.cli.report.facts.driver_version", lambda: 13000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda index: 0)
    status, out, _ = archfit("report", "--device", "rehearse:rtx5070")
    report = written()
    assert (status, report["rehearsal"]["stand_in"]["name"]) == (0, stand_in.name)
    assert (report["ceilings"], report["timings"], report["draw"]) == (None, [], None)
    assert "This is a rehearsal" in out
    assert "nvfp4.native            not tried: cannot be rehearsed" in out
    assert "tested_on" not in archfit("report", "--show", "archfit-report.json")[1]
    Path("card.json").write_text(json.dumps(report["device"]))
    assert resolve_device("card.json")[0].arch == "sm_120"


@pytest.mark.parametrize("card", ["v100", "rtx3090", "h200", "gb10"])
def test_the_checks_cover_every_format_and_feature_of_our_backends(card):
    for offer in (offer for plugin in discover() for offer in plugin.offers):
        if requests := [check.request for check in checks.checks_of(offer, PROFILES[card])]:
            formats = {request.weight_format or "dense" for request in requests}
            features = set().union(*(request.features for request in requests))
            assert formats == set(offer.backend.formats), offer.name
            assert features >= set(offer.backend.features), offer.name


@needs_nvrtc
def test_a_small_card_and_host_get_smaller_layers_and_fewer_children(monkeypatch):
    monkeypatch.setattr(pool, "cores", lambda: 32)
    monkeypatch.setattr(pool, "available_host_bytes", lambda: 12 * GiB)
    plugins = discover()
    offers = [offer for plugin in plugins for offer in plugin.offers]

    def widths(gib):
        card = attrs.evolve(PROFILES["rtx4090"], available_bytes=gib * GiB)
        timed = layers.timed_layers(offers, plugins[0].formats, card)
        assert 4 * max(getattr(request, "record_bytes", 0) for _, request in timed) < gib * GiB / 2
        every = [checks.Check(o.name, r, kind) for o, r in timed for kind in ("calls", "layer")]
        found = list(map(pool.Pool(card, print, print).width, every))
        return min(found), max(found)

    assert (widths(5), widths(23)) == ((1, 3), (3, 6))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "v100"], "is only a description"),
        (["--only", "absent"], "there is no plugin or backend 'absent'"),
        (["--export", "draws"], "which --show names"),
        (["--show", "r.json", "--only", "dense"], "--show takes no"),
        (["--show", "absent.json"], "cannot be read as JSON"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_file(archfit, arguments, message):
    status, _, err = archfit("report", *arguments)
    assert (status, message in err, os.listdir()) == (2, True, [])


def test_a_file_that_is_no_good_report_is_refused(archfit, unseen):
    archfit("report", "--device", "cpu", "--only", "reference.emulated")
    misnamed = draw.as_json(Document({"backend": "../up", "gpu": "CPU"}, {}))
    for contents, message in [
        ([], "is no report"),
        (written() | {"format_version": 2}, "has format_version 2"),
        (written() | {"checks": [{}]}, "is damaged"),
        (written(), "has no draw"),
        (written() | {"draw": misnamed | {"fingerprint": "0"}}, "is not that of its identity"),
        (written() | {"draw": misnamed}, "names no valid backend"),
    ]:
        Path("other.json").write_text(json.dumps(contents))
        status, _, err = archfit("report", "--show", "other.json", "--export", "draws")
        assert (status, message in err) == (2, True), err
    assert sorted(os.listdir()) == ["archfit-report.json", "other.json"]
