"""What a release wrote still opens. Each folder in `stored` is named after the commit that did."""

import json
import shutil

import pytest

import core
from core.device import resolve_device
from core.verification.verdicts import VerdictCache
from support import ROOT
from support.trials import UNTESTED, choice_for, reason
from support.tunable import layer, really_timed, select, tunable, tuning_of

__all__ = ["really_timed", "tunable"]  # fixtures


@pytest.fixture(params=["1bdd8c9"])
def stored(request):
    return ROOT / "tests/stored" / request.param


@pytest.fixture
def tuned(tunable):
    """The plugin as it was, but for its times: if it were tuned again, "slow" would win."""
    tunable.tactic_set, tunable.times["slow"] = {"compiler": "fake_tunable"}, 1
    return tunable


def test_a_device_file(stored):
    assert resolve_device(stored / "gb10.json")[0] == core.Device(
        name="NVIDIA GB10",
        capability=(12, 1),
        total_bytes=122_570 * 2**20,
        multiprocessors=48,
        shared_memory=101_376,
        unified_memory=True,
    )


def test_a_tactic_cache(stored, tuned, tmp_path):
    shutil.copytree(stored / "cache", tmp_path / "cache")
    run = layer()
    assert ({run(rows) for rows in range(1, 65)}, tuned.races) == ({"quick"}, 0)
    assert tuning_of(select())["plans"]["stored"] == 7


def test_a_draw(stored, tuned, archfit):
    (draw,) = (stored / "draws").glob("*.json")
    core.verify_draw(draw)
    assert archfit("tune", "--install", draw, "--device", "cpu")[0] == 0
    run = layer()
    assert ({run(rows) for rows in range(1, 65)}, tuned.races) == ({"quick"}, 0)


def test_a_verdict(stored, plug, cache, trials, tmp_path, monkeypatch):
    """It holds only for the code and the toolchain that it saw, so those are put back."""
    shutil.copytree(stored / "cache", tmp_path / "cache")
    (file,) = (stored / "cache/verdicts").rglob("*.json")
    identity = json.loads(file.read_text())["identity"]
    circumstances = {key: identity[key] for key in ("device", "toolchain", "code")}
    monkeypatch.setattr(VerdictCache, "_describe", lambda self, offer: circumstances)
    plug("new", UNTESTED)
    assert "gave all zeros at 1 row" in reason(choice_for(), "new.fast")
    assert not trials
