"""Mixed requests at once, with disconnects and bad input among them.

SOAK_REQUESTS=5000 gives the long run, and `-s` shows its figures.
"""

import collections
import contextlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import psutil

from support.loop import wait_until
from support.scripted import FAIL, saying
from support.server import ENDLESS, ask, serving, xml_call
from support.templates import needs_templates

pytestmark = needs_templates

REQUESTS, CLIENTS, ROUNDS = int(os.environ.get("SOAK_REQUESTS", 200)), 16, 5
CHAT, COMPLETE, RESPOND, MESSAGE = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
ANSWER_KEYS = {"text", "content", "delta", "arguments", "partial_json"}


def good(server, pick):
    """Every reply has words of its own, so that a mix-up between requests shows."""
    word, stream = f"é{pick.getrandbits(32):x}", pick.random() < 0.5
    path, calls = pick.choice([CHAT, COMPLETE, RESPOND, MESSAGE]), pick.random() < 0.2
    body = {
        "max_tokens": 200,
        "stream": stream,
        "reasoning": {"effort": "none"},
        "reasoning_effort": "none",
    }
    if path == COMPLETE:
        body["prompt"], expected = saying(word), word
    else:
        text, expected = (xml_call("f", a=word), f'{{"a": "{word}"}}') if calls else (word, word)
        body |= dict.fromkeys(["messages", "input"], ask(text))
        body["tools"] = [{"name": "f", "parameters": SCHEMA, "input_schema": SCHEMA}] * calls
        if path == CHAT and calls and pick.random() < 0.5:
            body["tool_choice"] = {"name": "f"}
        elif path == CHAT and not calls and pick.random() < 0.3:  # Each such grammar is new.
            body["response_format"] = {"type": "json_schema", "schema": {"const": word}}
            expected = f'"{word}"'
    status, reply = server.call(path, body)
    assert status == 200, reply
    if path == RESPOND and stream:
        reply = [event for event in reply if event["type"].endswith(".delta")]
    assert "".join(answer_in(reply)).lstrip() == expected, (path, body, reply)


def answer_in(data, key=None):
    """The texts and the arguments, in any protocol's reply or events."""
    if key == "input" and data:
        yield json.dumps(data, ensure_ascii=False)
    elif isinstance(data, dict | list):
        for inner_key, inner in data.items() if isinstance(data, dict) else enumerate(data):
            yield from answer_in(inner, inner_key)
    elif key in ANSWER_KEYS and data:
        yield data


def leaving(server, pick):
    body = ENDLESS | {"stream": pick.random() < 0.7, "n": pick.choice([1, 3])}
    with contextlib.closing(server.send(COMPLETE, body)) as connection:
        if body["stream"] and pick.random() < 0.7:
            connection.getresponse().read(pick.randrange(1, 2000))


def bad(server, pick):
    path, body, headers, expected = pick.choice(
        [
            (CHAT, b'{"messages": [', {}, 400),
            (CHAT, {"messages": ask("a"), "top_p": 7}, {}, 400),
            (CHAT, {"messages": ask("a")}, {"authorization": "Bearer wrong"}, 401),
            (COMPLETE, {"prompt": [[1], [10**6]]}, {}, 400),
            (COMPLETE, {"prompt": "a" * 9000}, {}, 400),
            (MESSAGE, {"messages": ask(f"a{FAIL}"), "max_tokens": 9}, {}, 500),
            (
                RESPOND,
                {"input": "a", "text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
                {},
                400,
            ),
        ]
    )
    assert server.call(path, body, headers)[0] == expected


def test_soak(chat_model):
    with serving(chat_model, "--max-batch", 8) as server, ThreadPoolExecutor(CLIENTS) as clients:
        process, kinds, usage = psutil.Process(server.process.pid), collections.Counter(), []

        def one(seed):
            pick = random.Random(seed)
            (kind,) = pick.choices([good, leaving, bad], [7, 1.5, 1.5])
            kind(server, pick)
            return kind.__name__

        for round_ in range(ROUNDS):
            kinds.update(clients.map(one, range(round_, REQUESTS, ROUNDS)))
            server.wait_until_idle()
            family = [process, *process.children()]
            usage.append(sum(each.memory_info().rss for each in family) / 2**20)
        print(dict(kinds), "MiB after each round:", [round(each, 1) for each in usage])

        assert len(kinds) == 3
        wait_until(lambda: [each.status for each in server.sockets()] == ["LISTEN"])
        assert max(usage[2:]) - usage[1] < 32
        assert "Traceback" not in server.log
        assert "never" not in server.log  # as in "exception was never retrieved"
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert psutil.wait_procs(family, 60)[1] == []
