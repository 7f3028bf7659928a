"""OpenAI's own client talks to a server process. It checks every response against its types."""

import asyncio
import json
from types import SimpleNamespace

import jsonschema
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM

import core
from core.server.protocols.chat_completions import _Writer
from support.models import oracle_logits
from support.scripted import FAIL, saying
from support.server import KEY, WEATHER, ask, uncached, xml_call
from support.templates import needs_templates

pytestmark = [needs_templates, pytest.mark.filterwarnings("ignore:deprecated")]  # completions

TOOL, FLAT_TOOL = {"type": "function", "function": WEATHER}, {"type": "function", **WEATHER}
CALLS = f"{xml_call('weather', city=' Århus ', days=2)}\n{xml_call('weather', city='東京')}"
ARGUMENTS = [{"city": " Århus ", "days": 2}, {"city": "東京"}]
REPLY = f"Both cities.\n</think>\n\nLooking.\n\n{CALLS}"
HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


class Forecast(pydantic.BaseModel):
    sunny: bool
    degrees: int = pydantic.Field(ge=-9, le=9)


@pytest.fixture(scope="module")
def client(server):
    settings = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, **settings) as connected:
        yield connected


def summary(completion):
    """All that a reply says, without its random ids."""

    def choice_summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        reasoning = choice.message.model_extra.get("reasoning_content")
        assert reasoning == choice.message.model_extra.get("reasoning")
        tokens = choice.logprobs and [each.bytes for each in choice.logprobs.content]
        return reasoning, choice.message.content or "", calls, choice.finish_reason, tokens

    return list(map(choice_summary, completion.choices)), completion.usage


def chat(client, messages, **fields):
    """The plain reply, once the streamed one has been seen to equal it."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    fields = {"model": "any", "messages": messages, "seed": 1} | fields
    create, state = client.chat.completions.create, ChatCompletionStreamState()
    extra = fields.pop("extra_body", {})
    plain = create(**fields, extra_body=extra | uncached())
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in create(**fields, **streaming, extra_body=extra | uncached()):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot) == summary(plain)
    return plain


def test_models(client):
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    assert client.models.retrieve("org/tiny").max_model_len == 8192


def test_a_whole_tool_loop(client):
    (first,) = chat(client, messages := ask(REPLY), tools=[TOOL]).choices
    assert (first.message.reasoning, first.message.content) == ("Both cities.", "Looking.")
    assert [json.loads(call.function.arguments) for call in first.message.tool_calls] == ARGUMENTS
    assert first.finish_reason == "tool_calls"
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(
            first.message.tool_calls, ["cold", saying("</think>Fine.")], strict=True
        )
    ]
    history = [*messages, first.message.model_dump(), *results]
    (second,) = chat(client, history, tools=[TOOL]).choices
    assert (second.message.content, second.finish_reason) == ("Fine.", "stop")
    # The model sees its own turn again, just as it wrote it.
    post = {"cast_to": object, "options": {}}
    root = str(client.base_url).removesuffix("v1/")
    tokens = client.post(f"{root}tokenize", body={"messages": history, "tools": [TOOL]}, **post)
    assert (
        f"<think>\n{REPLY}<|im_end|>"
        in client.post(f"{root}detokenize", body=tokens, **post)["prompt"]
    )


def test_samples_differ_and_a_seed_repeats_them(client):
    fields = {"n": 3, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    penalties = {
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "extra_body": {"ignore_eos": True},
    }
    reply = chat(client, HELLO, **fields, **penalties)
    assert len({str(choice.logprobs) for choice in reply.choices}) == 3
    assert (reply.model, reply.usage.completion_tokens) == ("org/tiny", 36)
    assert {len(each.top_logprobs) for each in reply.choices[0].logprobs.content} == {2}


def test_the_client_reads_a_stream_in_which_the_last_choice_answers_first():
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def choice(index, text):
        async def pieces():
            for _ in range(10 * (2 - index)):
                await asyncio.sleep(0)
            yield core.Completion(text, [0], "stop", message=core.Message(content=text))

        return SimpleNamespace(index=index, tokens=1, finish_reason="stop", pieces=pieces)

    async def deltas():
        choices = [choice(index, text) for index, text in enumerate("abc")]
        return [delta async for delta in _Writer(None, None).deltas(choices)]

    state, head = ChatCompletionStreamState(), {"id": "", "created": 0, "model": ""}
    for delta in asyncio.run(deltas()):
        chunk = {**head, "object": "chat.completion.chunk", "choices": [delta]}
        state.handle_chunk(openai.types.chat.ChatCompletionChunk(**chunk))
    assert [each.message.content for each in state.get_final_completion().choices] == list("abc")


def test_bias_and_penalties_reach_the_sampler(client):
    fields = {"model": "any", "prompt": "x", "max_tokens": 4, "logit_bias": {"64": 60, "65": 40}}
    assert client.completions.create(**fields).choices[0].text == "aaaa"
    assert client.completions.create(**fields, presence_penalty=100).choices[0].text[:2] == "ab"


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_demanded_call_overrules_the_model(client, choice):
    tools = [TOOL] + [{"type": "function", "function": {"name": "now"}}] * (choice != "required")
    (reply,) = chat(client, ask("Hm.</think>I refuse."), tools=tools, tool_choice=choice).choices
    assert (reply.message.content, reply.finish_reason) == (None, "tool_calls")
    for call in reply.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])


def test_calls_can_be_limited(client):
    def calls(**fields):
        return chat(client, ask(REPLY), tools=[TOOL], **fields).choices[0].message.tool_calls or ()

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}
    assert (calls(tool_choice="none"), calls(tool_choice=allowed)) == ((), ())
    assert [
        json.loads(c.function.arguments) for c in calls(parallel_tool_calls=False)
    ] == ARGUMENTS[:1]


@pytest.mark.parametrize("limit", [{"max_tokens": 70}, {"stop": "rhus"}])
def test_a_cut_off_call_is_reported_so_and_can_stay_in_the_history(client, limit):
    (reply,) = chat(client, ask(REPLY), tools=[TOOL], **limit).choices
    (call,) = reply.message.tool_calls
    assert reply.finish_reason == "length"
    assert '{"city": " Århus "'.startswith(call.function.arguments)
    result = {"role": "tool", "tool_call_id": call.id, "content": saying("</think>Again.")}
    again = chat(client, [*HELLO, reply.message.model_dump(), result], tools=[TOOL])
    assert again.choices[0].message.content == "Again."


def test_a_schema(client):
    fields = {"model": "any", "messages": ask("Hm.</think>no JSON"), "seed": 0}
    message = client.chat.completions.parse(**fields, response_format=Forecast).choices[0].message
    assert (type(message.parsed), message.reasoning) == (Forecast, "Hm.")
    reply = chat(
        client, ask('{"a": 1}'), response_format={"type": "json_object"}, reasoning_effort="none"
    )
    assert reply.choices[0].message.content == '{"a": 1}'
    parsed = client.responses.parse(model="any", input=fields["messages"], text_format=Forecast)
    assert isinstance(parsed.output_parsed, Forecast)


def test_a_completion_with_a_format_is_only_json(server):
    body = {"prompt": saying("<think>Hm.</think>8"), "max_tokens": 99}
    _, reply = server.call(
        "/v1/completions",
        body | {"response_format": {"type": "json_object", "schema": {"const": 7}}},
    )
    assert json.loads(reply["choices"][0]["text"]) == 7


def test_a_batch_of_token_ids_gets_the_logprobs_of_transformers(client, chat_model):
    model, prompts = AutoModelForCausalLM.from_pretrained(chat_model), [[5, 200, 201, 7], [9, 8]]
    fields = {"model": "any", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})  # for None
    reply = lenient.completions.create(**fields, max_tokens=1, n=2)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (6, 4)
    for choice, prompt in zip(reply.choices, [p for p in prompts for _ in "ab"], strict=True):
        expected = oracle_logits(model, prompt).log_softmax(1)
        following = torch.tensor([*prompt[1:], expected[-1].argmax()])
        first, *found = choice.logprobs.token_logprobs
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert first is None
        assert found == pytest.approx(expected[range(len(prompt)), following].tolist(), abs=1e-4)
        assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    alone = lenient.completions.create(**fields | {"prompt": "a<s>é!"}, max_tokens=0).choices[0]
    assert (alone.text, alone.logprobs.text_offset) == ("a<s>é!", [0, 1, 4, 4, 5])
    assert alone.logprobs.tokens == ["a", "<s>", r"bytes:\xc3", r"bytes:\xa9", "!"]


def test_streamed_completions_equal_plain_ones(server):
    body = {
        "prompt": ["a", saying("é日本 STOP no")],
        "stop": "STOP",
        "seed": 3,
        "echo": True,
        "n": 2,
    }
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, plain = server.call("/v1/completions", body | uncached())
    _, (*chunks, usage, done) = server.call(
        "/v1/completions", body | uncached() | {"stream": True, "stream_options": options}
    )
    for index, choice in enumerate(plain["choices"]):
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts if part["finish_reason"]] == [
            choice["finish_reason"]
        ]
    assert plain["choices"][3]["text"] == body["prompt"][1] + "é日本 "
    assert (usage["choices"], usage["usage"], done) == ([], plain["usage"], "[DONE]")
    assert chunks[-1]["usage"] == plain["usage"]


def respond(client, given, **fields):
    """The plain response, once the streamed one, and its deltas, have been seen to equal it."""

    def without_ids(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]

    fields = {"model": "any", "input": given} | fields
    plain = client.responses.create(**fields, extra_body=uncached())
    events = list(client.responses.create(**fields, stream=True, extra_body=uncached()))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{plain.status}")
    streamed = events[-1].response
    assert (without_ids(streamed), streamed.usage) == (without_ids(plain), plain.usage)
    assert [e.item for e in events if e.type == "response.output_item.done"] == streamed.output
    for item in streamed.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(deltas) == (
            item.arguments if item.type == "function_call" else item.content[0].text
        )
    return plain


def test_a_whole_tool_loop_of_responses(client):
    messages = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        *ask(REPLY),
    ]
    first = respond(client, messages, tools=[FLAT_TOOL], instructions="Help.")
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text) == ("Both cities.", "Looking.")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    output = saying("</think>Fine.")
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": output} for c in calls
    ]
    history = [*messages, *first.output, *results]
    with client.responses.stream(model="any", input=history, tools=[FLAT_TOOL]) as stream:
        assert stream.get_final_response().output_text == "Fine."


def test_a_response_names_a_tools_namespace_and_reports_a_cut(client):
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [FLAT_TOOL]}]
    text = saying("</think>" + xml_call("sky__weather", city="Oslo"))
    (call,) = respond(client, text, tools=tools).output
    assert (call.namespace, call.name, call.status) == ("sky", "weather", "completed")
    cut = respond(client, text, tools=tools, max_output_tokens=45)
    assert (cut.incomplete_details.reason, cut.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )


def test_an_overflow_is_told_as_each_client_expects(client):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, [{"role": "user", "content": "a" * 9000}])
    assert caught.value.code == "context_length_exceeded"
    for text in ("a" * 9000, "a" * 2_000_000):
        connection = client.responses.with_streaming_response.create(
            model="any", input=text, stream=True
        )
        with connection as response:
            last = json.loads(
                [line for line in response.iter_lines() if line][-1].removeprefix("data: ")
            )
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            caught.value.code,
        )


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only text is read"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "No user query"),
        ({"messages": []}, "at least 1 item"),
        ({"temperature": -1}, "temperature must be"),
        ({"top_logprobs": 21, "logprobs": True}, "at most 20"),
        ({"logit_bias": {"a": 1}}, "must be token ids"),
        ({"modalities": ["text", "audio"]}, "modalities is not supported"),
        ({"functions": [WEATHER]}, "functions is not supported"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "'custom' is not supported"),
        ({"extra_body": {"guided_regex": "a"}}, "guided_regex is not supported"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "needs a schema",
        ),
    ],
)
def test_a_bad_request_is_refused_before_its_stream_begins(client, fields, problem):
    with pytest.raises(openai.BadRequestError, match=problem):
        client.chat.completions.create(
            **{"model": "any", "messages": HELLO, "stream": True} | fields
        )


def test_other_errors_have_their_own_types(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Origin": "https://example.com"})
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="any", input="a", previous_response_id="resp_1")
    with pytest.raises(openai.BadRequestError, match="web_search"):
        client.responses.create(model="any", input="a", tools=[{"type": "web_search"}])
    with pytest.raises(openai.InternalServerError, match="not finite"):
        chat(client, ask(f"So far{FAIL}"))
    stream = client.chat.completions.create(model="any", messages=ask(f"So far{FAIL}"), stream=True)
    assert [next(stream).choices[0].delta.to_dict() for _ in "ab"][1]["reasoning"] == "S"
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)
    *_, last = client.responses.create(model="any", input=ask(FAIL), stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
