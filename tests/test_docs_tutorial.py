"""The backends of docs/tutorial-sequences.md, installed as a plugin, pass the page's own test."""

from support.manual import Page


def test_the_attention_and_recurrence_examples_pass_the_kit(plug):
    *module, test = Page.at("docs/tutorial-sequences.md").blocks
    plug("simple", "\n".join(block.code for block in module))
    names = {}
    exec(test.code, names)
    assert {case.name.split("-")[0] for case in names["cases"]} == {
        "simple.attention",
        "simple.recurrence",
    }
