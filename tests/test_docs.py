"""The Python in the manual runs."""

import re

import pytest

from support import ROOT


def python_in(page):
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return block


@pytest.mark.hub
def test_the_readme(capsys):
    exec(python_in("README.md"), {})
    assert "Paris" in capsys.readouterr().out


def test_a_selection_without_the_engine():
    names = {}
    exec(python_in("docs/usage.md"), names)
    assert callable(names["mlp_up"])


def test_the_tutorial_quotes_the_example_plugin():
    """Which test_install.py installs and runs."""
    example = ROOT / "examples" / "archfit-example"
    files = [example / "pyproject.toml", *example.glob("[at]*/*.py")]
    blocks = re.findall(
        r"```(?:python|toml)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S
    )
    assert len(blocks) == 7
    assert [b for b in blocks if not any(b in file.read_text() for file in files)] == []
