"""Enforcing the calls of gpt-oss, Gemma 4 and Mistral, with their real templates."""

import json
import random

import jsonschema
import pytest

from core import ArchfitError
from core.syntax.tools import tools_of
from support import replies
from support.markups import GEMMA, GPT_OSS, TOOLS, USER, each_template, loader, parts
from support.replies import WRITERS
from support.server import WEATHER
from support.templates import needs_templates

pytestmark = needs_templates
load = pytest.fixture(scope="module")(loader)

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
EDIT = {
    "name": "edit",
    "parameters": {
        "properties": {
            "id": {"type": "string", "pattern": r"^\d{2}/$"},
            "Mode": {"anyOf": [{"enum": ["on", "", 1, [True, {"k": "v"}]]}, {"type": "null"}]},
            "at": {"$ref": "#/$defs/place"},
            "odd: key": {"type": "string", "minLength": 2, "maxLength": 4},
            "size": {"type": "integer", "minimum": 3, "maximum": 30},
            "pair": {"type": "array", "prefixItems": [TEXT, {"type": "null"}], "items": False},
        },
        "required": ["id", "at", "size"],
        "$defs": {
            "place": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
        },
    },
}
OFFERED = [WEATHER, EDIT, {"name": "edit_all"}]


@each_template
@pytest.mark.parametrize("tags", ["special", "text"])
def test_whatever_a_grammar_allows_is_read_as_valid_calls_or_as_the_answer(load, name, tags):
    model, pick, seen = load(name, tags), random.Random(0), set()
    schema = {"type": "array", "items": {"enum": [1, "é"]}, "maxItems": 2}
    thought = WRITERS[name]("Hm.", "@").partition("@")[0].partition("<|start|>")[0]
    for choice in ["required", {"name": "edit"}, "auto", "none"] * 5:
        matcher = model.matcher(OFFERED, choice, schema)
        for token in (ids := model.tokenizer.encode(thought) if thought else []):
            matcher.accept(token)
        _, content, calls = parts(model.read(ids + model.sampled(matcher, pick), OFFERED))
        if calls:
            assert (content.strip(), choice != "none") == ("", True)
        else:
            assert choice in ("auto", "none")
            jsonschema.validate(json.loads(content), schema)
        for tool, arguments in calls:
            jsonschema.validate(arguments, tools_of(OFFERED)[tool].parameters)
        if isinstance(choice, dict):
            assert [tool for tool, _ in calls] == ["edit"]
        seen |= {tool for tool, _ in calls}
    assert len(seen) > 1


@each_template
@pytest.mark.parametrize("tags", ["special", "text"])
@pytest.mark.parametrize("reasoning", ["", "Hm. {"])
def test_a_grammar_allows_the_models_own_way_of_writing(load, name, tags, reasoning):
    model, write = load(name, tags), WRITERS[name]
    calls = [("weather", {"city": "<Oslo>", "days": 2})] * (1 if name == GPT_OSS else 2)
    for choice in ("required", "auto"):
        assert model.allows(model.matcher([WEATHER], choice, NUMBER), write(reasoning, "", calls))
    for tools in ([WEATHER], []):
        assert model.allows(model.matcher(tools, "auto", NUMBER), write(reasoning, "12"))
        assert not model.allows(model.matcher(tools, "auto", NUMBER), write(reasoning, "No."))
    assert not model.allows(model.matcher([WEATHER], "required"), write(reasoning, "12"))


def test_only_the_token_ends_the_analysis_and_a_continued_answer_can_still_call(load):
    model = load(GPT_OSS)
    before, after = map(model.tokenizer.encode, replies.harmony("@", "12").split("@"))
    assert model.allows(model.matcher(schema=NUMBER), before + model.spelled("<|end|> So") + after)
    begun = [USER, {"role": "assistant", "content": "It is "}]
    prompt = model.prompt(begun, continue_final_message=True)
    assert model.allows(model.matcher(schema=NUMBER, prompt=prompt), "12")
    reply = model.sampled(model.matcher(TOOLS, {"name": "f"}, prompt=prompt), random.Random(0))
    assert parts(model.read(reply, prompt=prompt)) == ("", "", [("f", {})])


A, B = ({"properties": {key: TEXT}, "required": [key]} for key in "ab")
TREE = {"properties": {"n": NUMBER, "kids": {"type": "array", "items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    ("parameters", "valid", "invalid"),
    [
        ({"anyOf": [A, B]}, {"b": "123"}, {}),
        ({"allOf": [A, B]}, {"a": "1", "b": "2"}, {"a": "1"}),
        ({"additionalProperties": {"enum": ["1"]}}, {"x": "1", "y": "1"}, {"x": "2"}),
        ({"additionalProperties": NUMBER}, {"New York": 1, "a/猫": 2}, {"x": "1"}),
        ({"properties": {"città": NUMBER}}, {"città": 1}, {"citta": 1}),
        (TREE, {"kids": [{"n": 2, "kids": []}]}, {"kids": [[]]}),
        ({"properties": {"b": NUMBER, "a": {}}}, {"a": [{"c": ""}, 1.5], "b": 1}, {"b": 1.5}),
        ({"properties": {"a": {"minItems": 3}}}, {"a": [1, 2, 3, 4]}, {"a": [1, 2]}),
        ({"properties": {"a": {"maxItems": 0}, "b": False}}, {"a": []}, {"b": 1}),
        ({"properties": {f"p{i}": NUMBER for i in range(300)}}, {"p1": 1, "p99": 2}, {"q": 1}),
    ],
)
def test_gemmas_grammar_follows_the_schema(load, parameters, valid, invalid):
    model, tools = load(GEMMA), [{"name": "f", "parameters": parameters, "strict": True}]
    outcomes = [
        model.allows(model.matcher(tools, "required"), replies.gemma4("", "", [("f", arguments)]))
        for arguments in (valid, invalid)
    ]
    assert outcomes == [True, False]


@pytest.mark.parametrize(
    "schema", [{"uniqueItems": True}, {"format": "date"}, {"oneOf": [TEXT, {}]}, {"not": TEXT}]
)
def test_a_strict_tool_is_refused_for_what_gemmas_grammar_cannot_enforce(load, schema):
    tool = {"name": "f", "parameters": {"properties": {"a": schema}}}
    assert load(GEMMA).matcher([tool], "required").error is None
    with pytest.raises(ArchfitError, match=f"cannot enforce {min(schema)}"):
        load(GEMMA).matcher([tool | {"strict": True}], "required")


@pytest.mark.parametrize(
    ("name", "tool", "problem"),
    [
        (GEMMA, {"parameters": {"properties": {"a": {"enum": []}}}}, "an empty enum"),
        (GEMMA, {"parameters": {"properties": {"a": {"minItems": 2, "maxItems": 1}}}}, "minItems"),
        (GEMMA, {"parameters": {"$ref": "other.json"}, "strict": True}, "another document"),
        (GPT_OSS, {"name": "two words"}, "whitespace"),
    ],
)
def test_a_tool_that_cannot_be_called_is_not_enforced(load, name, tool, problem):
    with pytest.raises(ArchfitError, match=problem):
        load(name).matcher([{"name": "f"} | tool], "required")
