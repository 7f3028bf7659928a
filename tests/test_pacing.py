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

REPLY = f"Hm é.</think>Before.\n{xml_call('weather', city='東京')}\nAfter. STOP"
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


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses", "messages"])
def test_a_paced_reply_equals_one_that_is_read_by_tokens(llm, path):
    body = dict.fromkeys(["messages", "input"], ask(REPLY))
    body["prompt"] = saying(REPLY) if path == "completions" else None
    body |= {"tools": [TOOL], "max_tokens": 999, "thinking": {"type": "enabled"}, "logprobs": 1}
    body |= {"stop": "STOP", "stop_sequences": ["STOP"]}
    replies, lengths = [], []
    with in_this_process(llm) as served:
        for seconds in (0, 3600):
            with mock.patch.object(Pacer, "pause", return_value=seconds):
                status, reply = served.call(f"/v1/{path}", body)
                lengths.append(len(served.call(f"/v1/{path}", body | {"stream": True})[1]))
            assert status == 200
            replies.append(re.sub(r"[0-9a-f]{24}|\b\d{10}\b", "", json.dumps(reply)))  # ids, times
    assert replies[0] == replies[1]
    assert lengths[1] < lengths[0]
