"""The real templates of gpt-oss, Gemma 4 and Mistral, whose tags are special tokens."""

import contextlib
import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from core import ArchfitError, Message
from core.syntax.markup import Thought
from core.syntax.tools import tools_of
from core.text.chat import Conversation
from core.text.decoder import ReplyDecoder
from core.text.grammar import Grammars, grammar_of
from core.text.resume_points import resume_points
from core.text.thinking import thought_after
from core.text.tool_calling import ToolCalling
from support import replies
from support.replies import NEXT_MESSAGE, QUOTE, WRITERS
from support.server import WEATHER
from support.templates import OWN_TAGS, needs_templates, template, write_chat_tokenizer
from support.tokenizers import SPACE, allowed_tokens, byte_fallback, ours, write_files

pytestmark = needs_templates

GPT_OSS, GEMMA, MISTRAL, NEMO = WRITERS
WIDTH = 288
USER = {"role": "user", "content": "ASK"}
TOOLS = [{"type": "function", "function": {"name": name, "description": ""}} for name in "fg"]
each_template = pytest.mark.parametrize("name", WRITERS)


class Model:
    """All that lies between a chat and a model's tokens."""

    def __init__(self, tokenizer):
        self.tokenizer, self.calling = tokenizer, ToolCalling(tokenizer, ())
        self.grammars = Grammars(tokenizer, WIDTH)
        self.tags = sorted({*tokenizer.markup.tags, *self.calling.syntax.tags})
        self.opening = self.prompt([USER], enable_thinking=True)
        self._byte_ids = {text: i for i, text in tokenizer.spellings().items()}

    def prompt(self, messages, tools=None, **variables):
        chat = self.calling.adapt(Conversation(messages, tools, variables))
        return self.tokenizer.encode_chat(chat, 10**6)

    def shown(self, *arguments, **variables):
        return self.tokenizer.decode(self.prompt(*arguments, **variables))

    def spelled(self, text):
        return [self._byte_ids[bytes([byte])] for byte in text.encode()]

    def read(self, reply, tools=TOOLS, prompt=None, reason="stop", stops=()):
        """Read a text or ids whole, token by token, and cut in two at every place."""
        ids = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        prompt, offered = prompt or self.opening, tools_of(tools)
        how = stops, thought_after(prompt, self.tokenizer), self.calling.syntax if tools else None

        def joined(*pieces):
            decoder = ReplyDecoder(self.tokenizer, prompt, *how, offered)
            parts = [decoder.add(piece, None)[1] for piece in pieces[:-1]]
            return Message.join([*parts, decoder.add(pieces[-1], reason)[1]])

        whole = joined(ids)
        assert joined(*([i] for i in ids), []) == whole
        for at in range(0, len(ids), 1 + len(ids) // 40):
            assert joined(ids[:at], ids[at:]) == whole
        return whole

    def matcher(self, tools=(), choice="auto", schema=None, prompt=None):
        grammar = self.calling.grammar(tools_of(tools), choice, grammar_of(schema, None))
        return self.grammars.matcher(grammar, prompt or self.opening)

    def allows(self, matcher, reply):
        """Whether the masks let the whole reply through, and let it end there."""
        for token in self.tokenizer.encode(reply) if isinstance(reply, str) else reply:
            if token not in allowed_tokens(self.grammars, [matcher], WIDTH)[0]:
                return False
            matcher.accept(token)
        return self.tokenizer.stop_tokens <= {*allowed_tokens(self.grammars, [matcher], WIDTH)[0]}

    def sampled(self, matcher, pick):
        """Any reply that the grammar allows. Tags and punctuation are favoured, so that it ends."""
        reply, favoured = [], {*self.spelled('"]},'), *self.tokenizer.info.added}
        while not matcher.is_complete:
            (allowed,) = allowed_tokens(self.grammars, [matcher], WIDTH)
            (token,) = pick.choices(allowed, [30 if i in favoured else 1 for i in allowed])
            if token in self.tokenizer.stop_tokens:
                break
            matcher.accept(token)
            reply.append(token)
            assert matcher.error is None
        return reply


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    loaded = {}
    with contextlib.ExitStack() as stack:

        def model(name, tags="special", text=None):
            if (name, tags) not in loaded:
                folder = tmp_path_factory.mktemp("markup")
                tokenizer = ours(write_chat_tokenizer(folder, text or template(name), tags))
                loaded[name, tags] = Model(stack.enter_context(contextlib.closing(tokenizer)))
                stack.callback(loaded[name, tags].grammars.close)
            return loaded[name, tags]

        yield model


def parts(message):
    assert all(call.is_complete for call in message.tool_calls)
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    return message.reasoning, message.content, calls


def call_of(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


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


@pytest.mark.parametrize(
    ("name", "variables", "words"),
    [
        (GPT_OSS, {}, "Reasoning: medium"),
        (GPT_OSS, {"enable_thinking": True}, "Reasoning: medium"),
        (GPT_OSS, {"enable_thinking": False}, "Reasoning: low"),
        (GPT_OSS, {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        (MISTRAL, {"enable_thinking": False}, '"reasoning_effort": "none"'),
        (MISTRAL, {"enable_thinking": True}, '"reasoning_effort": "high"'),
        (MISTRAL, {"reasoning_effort": "low"}, '"reasoning_effort": "high"'),
        (GEMMA, {"enable_thinking": True}, "<|think|>"),
        (GEMMA, {"enable_thinking": False}, "<|channel>thought\n<channel|>"),
        ("nemotron_3_super", {"reasoning_effort": "low"}, "{reasoning effort: low}"),
    ],
)
def test_thinking_is_asked_for_in_the_templates_own_terms(load, name, variables, words):
    assert words in load(name).shown([USER], **variables)


LOOP = [
    {"role": "system", "content": "RULE"},
    USER,
    {"role": "assistant", "content": "OLD", "reasoning_content": "STALE"},
    USER | {"content": "AGAIN"},
    {
        "role": "assistant",
        "content": "PLAN",
        "reasoning_content": "THOUGHT",
        "tool_calls": [call_of("f"), call_of("g")],
    },
    {"role": "tool", "content": "FIRST"},
    {"role": "tool", "content": "SECOND"},
]


@pytest.mark.parametrize(
    ("name", "thought", "pieces"),
    [
        (GPT_OSS, Thought.OPTIONAL, ["functions.f to=assistant", "FIRST", "functions.g to="]),
        (GEMMA, Thought.BEGUN, ["call:g", f"response:f{{value:{QUOTE}FIRST", "response:g"]),
        (MISTRAL, Thought.OPTIONAL, ["[TOOL_CALLS]f", "[TOOL_CALLS]g", "FIRST"]),
        ("nemotron_3_super", Thought.BEGUN, ["<function=f>", "<function=g>", "FIRST"]),
    ],
)
def test_a_tool_loop_is_shown_in_its_order_and_resumed_at_its_turns(load, name, thought, pieces):
    model = load(name)
    prompt = model.prompt(LOOP, TOOLS, enable_thinking=True)
    text = model.tokenizer.decode(prompt)
    places = [text.index(piece) for piece in ["AGAIN", "THOUGHT", "PLAN", *pieces, "SECOND"]]
    assert places == sorted(places)
    assert thought_after(prompt, model.tokenizer) is thought

    first, thinking, last = resume_points(prompt, model.tokenizer)
    other = [LOOP[0], USER | {"content": "OTHER"}]
    later = [*LOOP, {"role": "assistant", "content": "DONE"}, USER]
    for point, chat in [(first, other), (thinking, later)]:
        longer = model.prompt(chat, TOOLS, enable_thinking=True)
        shared = next((i for i in range(last) if prompt[i] != longer[i]), last)
        assert point <= shared
        assert shared - point < 16 or (name, point) == (MISTRAL, thinking)  # It drops no thinking.


@each_template
def test_a_reply_that_a_client_has_split_keeps_each_result_with_its_call(load, name):
    calls = [call_of(tool) | {"id": tool} for tool in "fg"]
    results = [{"role": "tool", "tool_call_id": tool, "content": f"OF {tool}"} for tool in "fg"]
    split = [{"role": "assistant", "tool_calls": [call]} for call in calls]
    split.append({"role": "assistant", "content": "PLAN"})
    whole = {"role": "assistant", "content": "PLAN", "tool_calls": calls}
    shown = load(name).shown
    assert shown([USER, *split, *results], TOOLS) == shown([USER, whole, *results], TOOLS)


@each_template
def test_a_chat_goes_on_after_an_empty_reply_and_a_result_whose_call_was_trimmed(load, name):
    chat = [LOOP[0], LOOP[-1], LOOP[2], USER, {"role": "assistant", "content": ""}, LOOP[3]]
    text = load(name).shown(chat, TOOLS)
    places = [text.index(piece) for piece in ["SECOND", "OLD", "ASK", "AGAIN"]]
    assert places == sorted(places)


PARTS = """
{%- for m in messages %}
{%- if loop.index0 and m.role == 'user' and messages[loop.index0 - 1].role == 'tool' %}
{{- raise_exception('a result needs a reply') }}{% endif %}
{%- if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- part.text if part.type == 'text' else '[THINK]' + part.thinking + '[/THINK]' }}
{%- endfor %}{% endif %}
{%- for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[ARGS]
{{- c.function.arguments | tojson }}{% endfor %}|{% endfor %}{{ tools | tojson }}"""


def test_a_template_that_wants_reasoning_as_a_part_and_no_user_after_a_result(load):
    text = load("parts", text=PARTS).shown([*LOOP[3:], USER], TOOLS)
    assert text.startswith("AGAIN|[THINK]THOUGHT[/THINK]PLAN[TOOL_CALLS]f")
    assert "|FIRST|SECOND\n\nASK|" in text


def test_ids_become_what_mistrals_older_templates_demand_and_stay_with_their_results(load):
    calls = [call_of("f") | {"id": "toolu_0123456789"}, call_of("g") | {"id": "a1b2c3d4e"}]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "1"} for c in reversed(calls)]
    text = load(NEMO).shown([USER, {"role": "assistant", "tool_calls": calls}, *results], TOOLS)
    assert [piece[:9] for piece in text.split('id": "')[1:]] == [
        *("call00001", "a1b2c3d4e", "a1b2c3d4e", "call00001")
    ]


@each_template
def test_a_template_that_would_fail_on_a_valid_tool_is_shown_it(load, name):
    tool = {"name": "unwrapped", "parameters": {"properties": {"a": {"enum": [1], "default": 1}}}}
    assert "unwrapped" in load(name).shown([USER], [tool])
