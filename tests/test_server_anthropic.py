"""Anthropic's own client talks to a server process. It checks every response against its types."""

import json

import anthropic
import jsonschema
import pytest

from support.scripted import FAIL, saying
from support.server import KEY, WEATHER, ask, uncached, xml_call
from support.templates import needs_templates

pytestmark = needs_templates

TOOL = {"name": "weather", "description": "Tells it.", "input_schema": WEATHER["parameters"]}
THINKING = {"type": "enabled", "budget_tokens": 1024}
CALLS = f"{xml_call('weather', city=' Århus ', days=2)}\n{xml_call('weather', city='東京')}"
REPLY = f"Both cities.\n</think>\n\nLooking.\n\n{CALLS}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.fixture(scope="module")
def client(server):
    settings = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, **settings) as connected:
        yield connected


def summary(message):
    kept = {"type", "text", "thinking", "name", "input"}
    content = [block.model_dump(include=kept) for block in message.content]
    return content, message.stop_reason, message.stop_sequence, message.usage.model_dump()


def send(client, messages, **fields):
    """The plain reply, once the streamed one has been seen to equal it."""
    fields = {"model": "any", "messages": messages, "max_tokens": 2000} | fields
    greedy = {"temperature": 0}
    plain = client.messages.create(**fields, extra_body=greedy | uncached())
    with client.messages.stream(**fields, extra_body=greedy | uncached()) as stream:
        assert summary(stream.get_final_message()) == summary(plain)
    return plain


def test_a_whole_tool_loop(client):
    system = [{"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}]
    fields = {"tools": [TOOL], "thinking": THINKING, "system": system}
    first = send(client, messages := ask(REPLY), **fields)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (
        "Both cities.",
        "Looking.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": " Århus ", "days": 2}, {"city": "東京"}]
    counted = client.messages.count_tokens(model="any", messages=messages, **fields)
    assert counted.input_tokens == first.usage.input_tokens

    content = [{"type": "text", "text": saying("</think>Fine.")}]
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": content} for c in calls]
    messages += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = send(client, messages, **fields)
    assert (second.content[0].text, second.stop_reason) == ("Fine.", "end_turn")
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


def test_calls_that_arrive_whole(client):
    """Inside the thinking they are held back until the reply ends."""
    reply = send(client, ask(CALLS), tools=[TOOL], thinking=THINKING)
    assert [block.input["city"] for block in reply.content] == [" Århus ", "東京"]


def test_the_events_of_a_stream(server):
    body = {"messages": ask("a</think>b"), "max_tokens": 99, "thinking": THINKING, "stream": True}
    _, events = server.call("/v1/messages", body)
    start, stop = "content_block_start", "content_block_stop"
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop, "message_delta", "message_stop"),
    ]


def test_a_results_blocks_stay_apart(client):
    def count(content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        messages = [*ask("a"), {"role": "user", "content": [result]}]
        return client.messages.count_tokens(model="any", messages=messages).input_tokens

    assert count([{"type": "text", "text": text} for text in ("12", "34")]) == count("12\n34")


def test_thinking_is_off_unless_it_is_asked_for(client):
    assert [block.type for block in send(client, ask("Hi.")).content] == ["text"]
    assert [block.type for block in send(client, ask("Hi."), thinking=THINKING).content] == [
        "thinking"
    ]


def test_the_reasons_to_stop(client):
    stopped = send(client, ask("one, two; three"), stop_sequences=["ee", "o; "])
    assert summary(stopped)[:3] == ([{"type": "text", "text": "one, tw"}], "stop_sequence", "o; ")
    cut = send(client, ask(xml_call("weather", days=2, city="Oslo")), tools=[TOOL], max_tokens=72)
    assert (cut.content[0].input, cut.stop_reason) == ({"days": 2}, "max_tokens")


def test_a_last_turn_of_the_assistant_is_continued(client):
    begun = {"role": "assistant", "content": "The answer is"}
    whole, bare = send(client, [*ask(" 42."), begun]), send(client, ask(" 42."))
    assert whole.content[0].text == " 42."
    assert whole.usage.input_tokens == bare.usage.input_tokens + len(begun["content"])


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_demanded_call_overrules_the_model(client, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    refusal = ask(xml_call("weather", city="Oslo", days=7) * 2)
    (call,) = send(client, refusal, tools=[TOOL], tool_choice=choice).content
    jsonschema.validate(call.input, WEATHER["parameters"])


def test_a_schema(client):
    config = {"format": {"type": "json_schema", "schema": {"enum": [{"a": 1}]}}}
    assert json.loads(send(client, ask("no"), output_config=config).content[0].text) == {"a": 1}


def test_an_overflow_is_told_in_the_words_that_claude_code_reads(client):
    messages = [{"role": "user", "content": "a" * 9000}]
    count = client.messages.count_tokens(model="any", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        send(client, messages)
    message = f"prompt is too long: {count} tokens > 8191 maximum"
    assert caught.value.body == {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": message},
    }


def test_errors_have_their_own_types(client):
    assert [model.id for model in client.models.list()] == ["org/tiny"]
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("other")
    with pytest.raises(anthropic.RequestTooLargeError):
        send(client, [{"role": "user", "content": "a" * 2**24}])
    for part in (IMAGE, {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}):
        with pytest.raises(anthropic.BadRequestError, match="only text is read"):
            send(client, [{"role": "user", "content": [part]}])
    with pytest.raises(anthropic.BadRequestError, match="web_search_20250305"):
        send(client, ask("a"), tools=[{"type": "web_search_20250305", "name": "web_search"}])
    with pytest.raises(anthropic.InternalServerError, match="not finite"):
        send(client, ask(f"a{FAIL}"))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(client.messages.create(model="any", messages=ask(FAIL), max_tokens=9, stream=True))
