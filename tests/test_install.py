"""Installing with pip into new environments outside the checkout.

They borrow this one's third-party packages, so that nothing is downloaded.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import core
from support import ROOT
from support.models import edit_json, write_tokenizer

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
EXAMPLE = "examples/archfit-example"
OURS = ("archfit", "__editable__", "core", "bin")
SMALL = ["--max-step-tokens", 16, "--max-batch", 2]  # verification tries every size
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENV, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree's sources as a repository of their own."""
    clone = tmp_path_factory.mktemp("clone")
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")
    for name in ("core", "plugins", "examples"):
        shutil.copytree(ROOT / name, clone / name, ignore=litter)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Sources"]):
        run("git", *command, cwd=clone)
    return clone


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        (self.site,) = folder.glob("lib/*/site-packages")
        for place in filter(Path.is_dir, map(Path, sys.path)):
            for entry in place.iterdir() if any(place.glob("*.dist-info")) else ():
                if not entry.name.startswith(OURS) and not (self.site / entry.name).exists():
                    (self.site / entry.name).symlink_to(entry)
        command = [folder / "bin/python", "-P", ROOT / "tests/support/warm_python.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.warm = subprocess.Popen(command, cwd=folder, env=ENV, **pipes)

    def run(self, program, *arguments):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def run_warm(self, script, *arguments):
        """Without the seconds that importing libraries takes."""
        output, errors = self.folder / "output", self.folder / "errors"
        command = [output, errors, script, *arguments]
        print(json.dumps(list(map(str, command))), file=self.warm.stdin, flush=True)
        assert self.warm.stdout.readline() == "0\n", errors.read_text()[-3000:]
        return output.read_text()

    def pip(self, command, *arguments):
        offline = ["--no-index", "--no-build-isolation"] * (command != "uninstall")
        self.run_warm(self.site / "pip/__main__.py", command, *offline, *arguments)

    def archfit(self, *arguments):
        return self.run_warm(self.folder / "bin/archfit", *arguments)

    def plan(self, model, device):
        return json.loads(self.archfit("plan", model, "--device", device, *SMALL, "--json"))


@pytest.fixture
def environment(tmp_path):
    environment = Environment(tmp_path / "venv")
    with environment.warm:
        yield environment


@pytest.fixture
def generates(environment, editable):
    """Checks the installed command's reply against ours, and gives the plugins that it saw."""
    write_tokenizer(editable)
    with core.LLM(editable, device="cpu") as llm:
        expected = llm.generate(["w1 w2"], 3)[0].text

    def check():
        options = ["--prompt", "w1 w2", "--max-new-tokens", 3, "--dtype", "float32"]
        assert environment.archfit("generate", editable, *options, *SMALL) == f"{expected}\n"
        listing = environment.archfit("plugins")
        assert "broken" not in listing
        return [line.split()[0] for line in listing.splitlines() if line[0] != " "]

    return check


def test_from_wheels_core_alone_and_with_each_plugin(environment, generates, clone, tmp_path):
    sources = [clone, *(clone / "plugins" / name for name in PLUGINS)]
    environment.pip("wheel", "--no-deps", "-w", tmp_path, *sources)
    environment.pip("install", *tmp_path.glob("*.whl"))
    assert generates() == ["reference", *PLUGINS]
    environment.pip("uninstall", "-y", *(f"archfit-{name}" for name in PLUGINS))
    assert generates() == ["reference"]
    for name in PLUGINS:
        environment.pip("install", "--no-deps", *tmp_path.glob(f"archfit_{name}-*.whl"))
        assert generates() == ["reference", name]
        environment.pip("uninstall", "-y", f"archfit-{name}")


def test_from_a_git_url(environment, generates, clone):
    url = f"git+{clone.as_uri()}"
    environment.pip("install", url, f"{url}#subdirectory=plugins/gdn")
    assert generates() == ["reference", "gdn"]
    assert "gdn.packed" in environment.run("archfit", "plugins")


def test_the_example_plugin_is_selected_and_passes_the_kit(environment, generates, clone, editable):
    environment.pip("install", clone, clone / EXAMPLE)
    assert generates() == ["reference", "example"]
    choice = environment.plan(editable, "cpu")["choices"][0]
    assert (choice["backend"], choice["verification"]) == ("example.matmul", "verified")

    edit_json(
        editable / "config.json", quantization_config={"quant_method": "awq", "group_size": 64}
    )
    choice = environment.plan(editable, "rtx4090")["choices"][0]
    assert (choice["backend"], choice["verification"]) == ("example.int4", "pending")
    assert "passed" in environment.run("python", "-m", "pytest", "-q", clone / EXAMPLE)
