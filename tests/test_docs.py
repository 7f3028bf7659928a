"""The Python in the manual runs."""

import re

import pytest

import core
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


def test_the_whole_plugin(plug, hybrid):
    plug("mine", python_in("docs/plugins.md"))
    with core.LLM(hybrid, device="cpu") as llm:
        assert llm.selection.to_dict()["choices"][0]["backend"] == "mine.matmul"
        assert len(llm.generate([[1]], 2)[0].token_ids) == 2
