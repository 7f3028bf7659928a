"""Real clients hold a tool loop with gpt-oss's, Gemma 4's and Mistral's templates."""

import asyncio
import json
from types import SimpleNamespace

import anthropic
import openai
import pytest

import core
from core.server.protocols.blocks import changes_of
from support.replies import WRITERS
from support.scripted import saying, scripted
from support.server import KEY, WEATHER, ask, in_this_process, write_model
from support.templates import needs_templates

pytestmark = needs_templates

OSLO = {"city": "Oslo", "days": 2}
ENDS = {"gptoss": "<|call|>", "gemma4_v10": "<|tool_response>"}


class Setting:
    def __init__(self, name, llm, url):
        self.llm, write = llm, WRITERS[name]
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
        self.thought = "Hm." * (name != "mistral_nemo")
        self.say = lambda content, *calls: write(self.thought, content, calls)
        self.question = ask(self.say("Looking.", ("weather", OSLO)) + ENDS.get(name, ""))
        answer = self.say("Sunny.")
        if name == "gemma4_v10":  # After a result, its template opens the thinking.
            answer = answer.removeprefix("<|channel>thought\n")
        self.result = saying(answer)


@pytest.fixture(scope="module", params=WRITERS)
def it(request, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), request.param, "special")
    with (
        scripted(folder),
        core.LLM(folder, device="cpu", prefix_cache=True) as llm,
        in_this_process(llm) as served,
    ):
        setting = Setting(request.param, llm, served.url)
        with setting.openai, setting.anthropic:
            yield setting


def test_chat_completions(it):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    fields = {"model": "m", "tools": tools, "reasoning_effort": "high", "temperature": 0}
    with it.openai.chat.completions.stream(messages=it.question, **fields) as stream:
        (choice,) = stream.get_final_completion().choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.model_extra.get("reasoning", ""), message.content) == (it.thought, "Looking.")
    assert (json.loads(call.function.arguments), choice.finish_reason) == (OSLO, "tool_calls")
    chat = [*it.question, message, {"role": "tool", "tool_call_id": call.id, "content": it.result}]
    reply = it.openai.chat.completions.create(messages=chat, **fields)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Sunny.", "stop")
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_responses(it):
    tools = [{"type": "function", **WEATHER}]
    fields = {"model": "m", "tools": tools, "reasoning": {"effort": "high"}, "temperature": 0}
    with it.openai.responses.stream(input=it.question, **fields) as stream:
        first = stream.get_final_response()
    *thoughts, text, call = first.output
    assert "".join(item.content[0].text for item in thoughts) == it.thought
    assert (text.content[0].text, json.loads(call.arguments)) == ("Looking.", OSLO)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": it.result}
    second = it.openai.responses.create(input=[*it.question, *first.output, result], **fields)
    assert (second.output_text, second.status) == ("Sunny.", "completed")


def test_messages(it):
    tools = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
    fields = {"model": "m", "tools": tools, "thinking": {"type": "adaptive"}, "max_tokens": 300}
    with it.anthropic.messages.stream(messages=it.question, **fields) as stream:
        first = stream.get_final_message()
    *thoughts, text, call = first.content
    assert "".join(block.thinking for block in thoughts) == it.thought
    assert (text.text, call.input, first.stop_reason) == ("Looking.", OSLO, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": it.result}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = it.anthropic.messages.create(messages=[*it.question, *turns], **fields)
    assert (second.content[-1].text, second.stop_reason) == ("Sunny.", "end_turn")


def test_grammars_overrule_the_model_after_its_reasoning(it):
    keywords = {"template_args": {"enable_thinking": True}, "max_new_tokens": 400}
    (answer,) = it.llm.generate(ask(it.say("No.")), json_schema={"enum": [7]}, **keywords)
    assert (answer.message.reasoning, json.loads(answer.message.content)) == (it.thought, 7)
    chat = ask(it.say("", ("weather", OSLO | {"days": 9})))
    (reply,) = it.llm.generate(chat, tools=[WEATHER], tool_choice={"name": "weather"}, **keywords)
    arguments = json.loads(reply.message.tool_calls[0].arguments)
    assert (reply.message.reasoning, arguments["city"]) == (it.thought, "Oslo")
    assert arguments["days"] in (1, 2, 3)


def test_anthropics_effort_reaches_a_template_that_has_levels(it):
    def count(effort):
        fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        return it.anthropic.messages.count_tokens(model="m", messages=ask(""), **fields)

    has_levels = it.llm.tool_syntax == "harmony"
    assert (count("low") != count("medium")) == has_levels


def test_reasoning_that_resumes_within_a_piece_splits_no_block():
    messages = [
        core.Message(content="Look"),
        core.Message("ing.", "Hm.", (core.ToolCall(0, "f", "{", False, content_offset=4),)),
        core.Message("", "So.", (core.ToolCall(0, "f", "}", True),)),
    ]

    async def pieces():
        for message in messages:
            yield SimpleNamespace(message=message)

    async def texts():
        changes = changes_of(SimpleNamespace(pieces=pieces))
        return [block.text async for step, block in changes if step == "stop"]

    assert asyncio.run(texts()) == ["Looking.", "Hm.", "{}", "So."]
