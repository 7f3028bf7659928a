"""Reading the replies of gpt-oss, Gemma 4 and Mistral, with their real templates."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from core import Message
from core.syntax.markup import Thought
from core.syntax.tools import tools_of
from core.text.decoder import ReplyDecoder
from support import replies
from support.markups import (
    GEMMA,
    GPT_OSS,
    MISTRAL,
    NEMO,
    TOOLS,
    USER,
    Model,
    call_of,
    each_template,
    loader,
    parts,
)
from support.replies import NEXT_MESSAGE, QUOTE, WRITERS
from support.templates import OWN_TAGS, needs_templates, template
from support.tokenizers import SPACE, byte_fallback, ours, write_files

pytestmark = needs_templates
load = pytest.fixture(scope="module")(loader)

TEXTS = st.lists(st.sampled_from([*'{}[]<>|",:\\\n é猫', "to=", "call:", "null"]), max_size=6).map(
    "".join
)
WORDS = TEXTS.map(lambda text: f"a{text}z")
KEYS = st.sampled_from(["a", "B", "file_path", "x-y", "two words", "città", "test:unit"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=2) | st.dictionaries(KEYS, v, max_size=2), max_leaves=4
)
CALLS = st.tuples(st.sampled_from("fg"), st.dictionaries(KEYS, VALUES, max_size=3))


@each_template
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.just("") | WORDS, st.lists(CALLS, min_size=1, max_size=2))
def test_the_calls_that_a_template_writes_are_read_back_and_written_alike(
    load, name, reasoning, calls
):
    model, reasoning = load(name), reasoning * (name != NEMO)
    calls = calls[:1] if name == GPT_OSS else calls  # A call ends its reply.
    turn = {"role": "assistant", "content": "", "reasoning_content": reasoning}
    turn["tool_calls"] = [call_of(tool, **arguments) for tool, arguments in calls]
    results = [{"role": "tool", "content": "RESULT"}] * len(calls)
    prompt = model.prompt([USER], TOOLS, enable_thinking=True)
    longer = model.prompt([USER, turn, *results], TOOLS, enable_thinking=True)
    assert longer[: len(prompt)] == prompt
    reply = longer[len(prompt) :]
    end = next(i for i, token in enumerate(reply) if token in model.tokenizer.stop_tokens)
    message = model.read(reply[:end], prompt=prompt)
    assert parts(message) == (reasoning, "", calls)
    assert model.prompt([USER, message.to_dict(), *results], TOOLS, enable_thinking=True) == longer


@each_template
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.just("") | WORDS, WORDS, st.lists(CALLS, max_size=2))
def test_a_reply_is_read_as_the_model_meant_it(load, name, reasoning, content, calls):
    expected = reasoning * (name != NEMO), content, calls
    assert parts(load(name).read(WRITERS[name](*expected))) == expected


FRAGMENTS = [
    *("analysis", "final", "commentary", "assistant", " to=functions.f", "json", "thought\n"),
    *("call:f{", "f", "a:", '{"a": 1}', '[{"name": "g", "arguments": {}}', *'{}[]",<\n é'),
]


@each_template
@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data(), st.sampled_from(["stop", "length"]), st.sampled_from([TOOLS, []]))
def test_any_reply_is_read_alike_wherever_it_is_cut_and_leaks_no_tag(
    load, name, data, reason, tools
):
    model = load(name)
    tags = [tag for tag in model.tags if tag in model.tokenizer.special_ids]
    fragments = st.sampled_from(tags) | st.sampled_from(FRAGMENTS)
    reply = "".join(data.draw(st.lists(fragments, max_size=12)))
    message = model.read(reply, tools, reason=reason)
    assert not [tag for tag in tags if tag in message.content + message.reasoning]


@each_template
def test_a_call_is_streamed_and_is_never_complete_if_it_is_cut_off(load, name):
    model, calls = load(name), [("f", {"a": "b" * 9, "c": [12, {"d": None}]})]
    ids = model.tokenizer.encode(WRITERS[name]("", "", calls))
    (whole,) = model.read(ids).tool_calls
    lengths = set()
    for end in range(len(ids)):
        decoder = ReplyDecoder(
            model.tokenizer, [], (), Thought.OPTIONAL, model.calling.syntax, tools_of(TOOLS)
        )
        for call in decoder.add(ids[:end], "length")[1].tool_calls:
            assert call.name == "f"
            assert call.is_complete == (call.arguments == whole.arguments) or name == NEMO
            lengths.add(call.arguments.count("b"))
    assert lengths == set(range(10))


@each_template
def test_a_reply_that_is_cut_off_anywhere_shows_none_of_its_markup(load, name):
    model = load(name)
    ids = model.tokenizer.encode(WRITERS[name]("Hm.", "So.", [("weather", {"a": 1})] * 2))
    for end in range(1, len(ids), 2):
        message = model.read(ids[:end], reason="length")
        assert "Hm.".startswith(message.reasoning)
        assert "So.".startswith(message.content)


@each_template
def test_tags_that_are_spelled_out_stay_text_in_both_directions(load, name):
    model = load(name)
    quoted = WRITERS[name]("Hm.", "So.", [("g", {"a": "b"})]) + "".join(model.tags)
    quoted = "Quote: " + quoted + "<|channel|>final<|message|>"
    encode = model.tokenizer.encode
    before, after = WRITERS[name]("", "@", [("f", {"a": "@"})]).split("@", 1)
    within, rest = after.split("@")
    argument = quoted if name == GEMMA else json.dumps(quoted)[1:-1]
    ids = encode(before) + model.spelled(quoted) + encode(within) + model.spelled(argument)
    assert parts(model.read(ids + encode(rest))) == ("", quoted, [("f", {"a": quoted})])

    def special_tokens(text):
        asked = {"role": "assistant", "content": "", "tool_calls": [call_of("f", a=text)]}
        roles = ("tool", "assistant", "user")
        others = [{"role": role, "content": text} for role in roles]
        prompt = model.prompt([USER | {"content": text}, asked, *others], TOOLS)
        return [i for i in prompt if i in model.tokenizer.special_tokens]

    assert special_tokens(quoted) == special_tokens("Plain.")


@each_template
def test_a_stop_string_never_matches_a_tag(load, name):
    model, expected = load(name), ("Hm." * (name != NEMO), "So.", [("f", {"a": 1})])
    stops = [*model.tags, "<", "[T", ".!"]
    assert parts(model.read(WRITERS[name](*expected), stops=stops)) == expected
    assert model.read(WRITERS[name]("Hm.", "One. Two."), stops=[" Two"]).content == "One."


def test_tags_keep_their_places_among_byte_tokens_that_are_held_back(tmp_path):
    codec = byte_fallback(["<|turn>", *OWN_TAGS[1]])
    codec.normalizer = normalizers.Replace(" ", SPACE)  # As in Gemma's, no space is put first.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template(GEMMA)}
    expected = "É 猫", "A b É", [("f", {"a": "猫", "b": [" É", ""]})]
    with contextlib.closing(ours(write_files(tmp_path, codec, **settings))) as tokenizer:
        assert parts(Model(tokenizer).read(replies.gemma4(*expected))) == expected


CALLED = ("", "", [("f", {"a": 1})])


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        (GPT_OSS, ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}', CALLED),
        (GPT_OSS, '<|channel|>analysis to=functions.f code<|message|>{"a": 1}}', CALLED),
        (GPT_OSS, '<|channel|>commentary to=functions.f<|channel|>x<|message|> {"a": 1}', CALLED),
        (GPT_OSS, '<|channel|>commentary <|constrain|>json to=f<|message|>{"a": 1}', CALLED),
        (GPT_OSS, "<|channel|>analysis to=a.b<|message|>{}", ("", "", [("a.b", {})])),
        (GPT_OSS, "<|channel|>final <|constrain|>JSON<|message|>{}", ("", "{}", [])),
        (GPT_OSS, "<|channel|>final Hello there.", ("", " Hello there.", [])),
        (GPT_OSS, "No header at all.", ("", "No header at all.", [])),
        (GPT_OSS, "<|channel|>analysis<|message|>a<|channel|>final<|message|>b", ("a", "b", [])),
        (GPT_OSS, "<|channel|>commentary to=functions.f", ("", "", [])),
        (
            GPT_OSS,
            NEXT_MESSAGE.join([replies.harmony("a", "b"), replies.harmony("c", "d")]),
            ("a\n\nc", "b\n\nd", []),
        ),
        (GEMMA, '<|tool_call>call:f{ "a" : 1 }}\n<tool_call|>', CALLED),
        (GEMMA, f"<|tool_call>call:f{{{QUOTE}a{QUOTE}:1}}", CALLED),
        (GEMMA, "<|tool_call>call:f{a:[None,b c]}", ("", "", [("f", {"a": [None, "b c"]})])),
        (GEMMA, "<|tool_call>call:f{a:x://y,b:c:2}", ("", "", [("f", {"a": "x://y", "b:c": 2})])),
        (GEMMA, "<|channel>thought\nSo<|tool_call>call:f{a:1}<tool_call|>", ("So", *CALLED[1:])),
        (GEMMA, "a<|channel>thought\nb<channel|>c<channel|>", ("b", "ac", [])),
        (MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', CALLED),
        (MISTRAL, '[TOOL_CALLS]f{"a": 1}', CALLED),
        (MISTRAL, "[TOOL_CALLS]f[ARGS][TOOL_CALLS]g[ARGS]{}", ("", "", [("f", {}), ("g", {})])),
        (NEMO, '[TOOL_CALLS][{"arguments": {"a": 1}, "name": "f"}]', CALLED),
    ],
)
@pytest.mark.parametrize("tags", ["special", "text"])
def test_replies_that_stray_from_the_template(load, name, tags, reply, expected):
    if tags == "text":  # Only a token can be told from text that looks like it.
        reply = reply.removesuffix("<channel|>")
    assert parts(load(name, tags).read(reply)) == expected


def test_without_tools_a_message_to_one_is_kept_from_the_content(load):
    message = load(GPT_OSS).read("<|channel|>analysis to=python code<|message|>1 + 1", tools=[])
    assert message == Message(reasoning="1 + 1")


@pytest.mark.parametrize(
    ("name", "ends"),
    [(GPT_OSS, ["<|return|>", "<|call|>"]), (GEMMA, ["<turn|>", "<|tool_response>"])],
)
def test_the_tokens_that_end_a_reply_need_not_be_in_the_config(load, name, ends):
    tokenizer = load(name).tokenizer
    assert {tokenizer.special_tokens[i] for i in tokenizer.stop_tokens} == {*ends, "<|im_end|>"}
