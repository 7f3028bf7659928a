"""How a chat is shown to gpt-oss, Gemma 4 and Mistral, with their real templates."""

import pytest

from core.syntax.markup import Thought
from core.text.resume_points import resume_points
from core.text.thinking import thought_after
from support.markups import (
    GEMMA,
    GPT_OSS,
    MISTRAL,
    NEMO,
    TOOLS,
    USER,
    call_of,
    each_template,
    loader,
)
from support.replies import QUOTE
from support.templates import needs_templates

pytestmark = needs_templates
load = pytest.fixture(scope="module")(loader)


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
