"""Running `archfit report` in an empty folder, and reading its file."""

import json
from pathlib import Path

import pytest

from core.cli.report import checks
from core.isolation import Child


@pytest.fixture(autouse=True)
def in_empty_folder(cache, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


@pytest.fixture
def unseen(monkeypatch):
    """Children pass every check unseen, and time nothing. Gives the checks' list."""
    seen = []

    def call(self, function, check, *_, on_step):
        seen.extend([check] * isinstance(check, checks.Check))

    monkeypatch.setattr(Child, "call", call)
    return seen


def written(name="archfit-report.json"):
    return json.loads(Path(name).read_text())


def outcomes(report):
    """Each backend's first outcome that is no pass, with its message; or else its pass."""
    ordered = sorted(report["checks"], key=lambda c: c["outcome"] not in ("passed", "skipped"))
    return {check["backend"]: (check["outcome"], check["message"]) for check in ordered}
