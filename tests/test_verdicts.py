"""When a cached verdict counts."""

import json
import os

import attrs
import pytest

import core
from support.fake_plugins import offering
from support.trials import GEMM, UNTESTED, choice_for, reason, running

pytestmark = pytest.mark.usefixtures("cache")


def test_a_verdict_ends_with_a_change_in_any_module_that_the_backend_imported(plug):
    site = plug("thin", running("import its_kernels; x = x * its_kernels.FACTOR"))
    (site / "its_kernels.py").write_text("FACTOR = 1")
    assert choice_for()["backend"] == "thin.fast"
    (site / "its_kernels.py").write_text("FACTOR = 0.0")
    assert "all zeros" in reason(choice_for(), "thin.fast")


def test_what_a_verdict_depends_on(plug, trials, monkeypatch):
    site = plug("new", offering("backend(tested_on=[], requires=['fake_helper'])"))
    plug("helper", offering("backend(priority=-9)"))
    cpu = core.select_backends(requests=[], device="cpu").device

    def is_tried(request=GEMM, device=cpu, **keywords):
        trials.clear()
        assert choice_for(request, device, **keywords)["backend"] == "new.fast"
        return bool(trials)

    assert is_tried()
    assert not is_tried()
    assert not is_tried(attrs.evolve(GEMM, bias=True))  # which the backend never sees
    assert not is_tried(device=attrs.evolve(cpu, available_bytes=1))
    assert is_tried(attrs.evolve(GEMM, dtype="float16"))
    assert is_tried(max_batch=64)
    assert is_tried(device=attrs.evolve(cpu, name="another CPU"))

    metadata = site / "fake_helper-1.0.dist-info" / "METADATA"
    metadata.write_text(metadata.read_text().replace("Version: 1.0", "Version: 1.1"))
    assert is_tried()
    (source,) = (file for file in site.glob("*.py") if "fake_helper" in file.read_text())
    before = source.stat()
    source.write_text(source.read_text().replace("values.T", "values.H"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_tried()
    monkeypatch.setattr("torch.__version__", "9.9")
    assert is_tried()
    assert not is_tried()


def test_a_verdict_ends_with_a_change_in_cores_device_headers(plug, trials, tmp_path, monkeypatch):
    plug("new", offering("backend(tested_on=[], requires=['nvrtc'])"))
    monkeypatch.setattr("core.cuda.compiler.version", lambda: "12.9")
    monkeypatch.setattr("core.verification.verdicts._CORE", tmp_path)
    (header := tmp_path / "cuda" / "include" / "mma.cuh").parent.mkdir(parents=True)
    for text, tried in (("before", 1), ("before", 1), ("after", 2)):
        header.write_text(text)
        choice_for()
        assert len(trials) == tried


@pytest.mark.parametrize(
    "damage", [b"", b'{"identity": ', b"\xff\xfe\x00", b"[]", b'{"failure": 1}']
)
def test_a_damaged_verdict_is_a_miss(plug, trials, cache, damage):
    plug("new", UNTESTED)
    choice_for()
    (file,) = cache()
    file.write_bytes(damage)
    assert choice_for()["backend"] == "new.fast"
    assert len(trials) == 2
    assert json.loads(file.read_text())["format_version"] == 1


def test_a_cache_that_cannot_be_written_is_a_warning(plug, trials, tmp_path, caplog):
    plug("new", UNTESTED)
    (tmp_path / "cache").write_text("a file")
    assert choice_for()["backend"] == "new.fast"
    assert "verdicts cannot be kept" in caplog.text
