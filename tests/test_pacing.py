"""Replies that take turns have fewer pieces, and say the same."""

import asyncio
import json
import re
from unittest import mock

import pytest

import core
from core.server import pacer
from core.server.pacer import Pacer
from support.loop import held
from support.scripted import saying, scripted
from support.server import WEATHER, ask, in_this_process, xml_call
from support.templates import needs_templates

pytestmark = needs_templates

CALL = xml_call("weather", city="東京")
REPLY = f"Hm é.</think>Before.\n{CALL}\nAfter. STOP"
SAYING = {"text", "content", "reasoning", "thinking", "delta", "name", "arguments", "partial_json"}
SAYING |= {"role", "logprob", "finish_reason", "stop_reason", "status", "message"}
TOOL = WEATHER | {"input_schema": WEATHER["parameters"]}


@pytest.fixture(scope="module")
def llm(chat_model):
    with scripted(chat_model), core.LLM(chat_model, device="cpu") as loaded:
        yield loaded


def test_turns_come_at_the_limit_after_a_burst_and_do_not_pile_up_while_idle():
    turns = Pacer()
    for now in (100.0, 200.0):
        with mock.patch("time.monotonic", return_value=now):
            pauses = [turns.pause() for _ in range(pacer.BURST + pacer.CHUNKS_PER_SECOND + 1)]
        assert (max(pauses[: pacer.BURST]), pauses[-1]) == (0, pytest.approx(1))


def test_a_pause_gathers_tokens_and_the_end_cuts_it_short(llm):
    async def read(permits):
        pauses = iter([0, 3600])
        pieces = llm.submit(saying("abcdef"), 99).paced(lambda: next(pauses))
        permits.release(4)
        found = [await anext(pieces), await anext(pieces)]
        rest = asyncio.ensure_future(anext(pieces))
        await asyncio.sleep(0)  # It is in its pause now.
        permits.release(99)
        return [*found, await rest]

    with held(llm) as permits:
        pieces = asyncio.run(read(permits))
    assert [(p.text, p.finish_reason) for p in pieces] == [
        ("a", None),
        ("b", None),
        ("cdef", "stop"),
    ]


def values_in(data, key=None):
    """Every plain value in JSON data, with its key."""
    if isinstance(data, dict):
        for inner_key, inner in data.items():
            yield from values_in(inner, inner_key)
    elif isinstance(data, list):
        for inner in data:
            yield from values_in(inner, key)
    elif data:
        yield key, data


def added_up(events):
    """What a stream says, however it is cut into chunks."""
    said = dict.fromkeys(SAYING, "")
    for key, value in values_in(events):
        if key in said:
            said[key] += str(value)
    return said


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses", "messages"])
@pytest.mark.parametrize("text", [REPLY, CALL], ids=["after thinking", "inside thinking"])
def test_a_paced_reply_equals_one_that_is_read_by_tokens(llm, path, text):
    body = dict.fromkeys(["messages", "input"], ask(text))
    body["prompt"] = saying(text) if path == "completions" else None
    body |= {"tools": [TOOL], "max_tokens": 999, "thinking": {"type": "enabled"}, "logprobs": 1}
    body |= {"stop": "STOP", "stop_sequences": ["STOP"]}
    replies, streams = [], []
    with in_this_process(llm) as served:
        for seconds in (0, 3600):
            with mock.patch.object(Pacer, "pause", return_value=seconds):
                status, reply = served.call(f"/v1/{path}", body)
                streams.append(served.call(f"/v1/{path}", body | {"stream": True})[1])
            assert status == 200
            assert "東京" in str(added_up(streams[-1]))
            replies.append(re.sub(r"[0-9a-f]{24}|\b\d{10}\b", "", json.dumps(reply)))  # ids, times
    assert replies[0] == replies[1]
    assert added_up(streams[0]) == added_up(streams[1])
    assert len(streams[1]) < len(streams[0]) or text is CALL  # Such a call is held back anyway.
