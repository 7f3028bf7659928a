"""How the server starts and ends, and what it does when a part of it dies."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import core
from core.server import access
from core.server.process import ServerProcess, Settings
from support.loop import wait_until
from support.models import edit_json
from support.scripted import BREAK_DEVICE, saying
from support.server import ENDLESS, KEY, ask, events_in, serving
from support.templates import needs_templates

pytestmark = needs_templates

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}


def test_health_fails_once_the_engine_has_died(chat_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1, temperature=0.6)
    with serving(folder, "--max-model-len", "1k") as served:
        assert re.search(
            r"context +1,000 tokens\n.*\nsampling +temperature 0.6, top_k 1\n", served.banner
        )
        replies = served.call(COMPLETE, {"prompt": "a", "n": 4})[1]["choices"]
        assert len({reply["text"] for reply in replies}) == 1  # The checkpoint's top_k holds.
        assert served.call("/health")[0] == 200
        assert served.call(CHAT, {"messages": ask(BREAK_DEVICE)})[0] == 500
        wait_until(lambda: served.call("/health")[0] == 503)
        status, reply = served.call(CHAT, HELLO)
        assert (status, "illegal memory access" in reply["error"]["message"]) == (503, True)


@pytest.mark.skipif(sys.platform != "linux", reason="signals a thread by its id")
def test_a_sigterm_that_does_not_interrupt_the_main_thread_still_ends_an_idle_server(chat_model):
    """One that comes just before that thread begins to wait does not interrupt it either."""
    with serving(chat_model) as served:
        assert served.call("/health")[0] == 200
        threads = psutil.Process(served.process.pid).threads()
        os.kill(max(each.id for each in threads if each.id != served.process.pid), signal.SIGTERM)
        assert served.process.wait(30) == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_lets_a_running_reply_end(chat_model, ranks):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher += ["--master-port", str(free.getsockname()[1])]
    with serving(
        chat_model, "--tensor-parallel-size", ranks, launcher=launcher * (ranks > 1)
    ) as served:
        family = psutil.Process(served.process.pid).children(recursive=True)
        text = "All of this is said. " * 15
        response = served.send(
            COMPLETE, {"prompt": saying(text), "max_tokens": 999, "stream": True}
        ).getresponse()
        served.process.terminate()
        *chunks, done = events_in(response.read().decode())
        assert ("".join(chunk["choices"][0]["text"] for chunk in chunks), done) == (text, "[DONE]")
        assert served.process.wait(60) == 0 or ranks > 1, served.log  # torchrun reports the signal.
        assert psutil.wait_procs(family, 60)[1] == []


def test_ctrl_c_right_after_the_banner_ends_it_quietly(chat_model):
    with serving(chat_model) as served:
        served.process.send_signal(signal.SIGINT)
        assert (served.process.wait(60), "Traceback" in served.log) == (0, False)


def test_a_second_ctrl_c_does_not_wait_for_replies(chat_model):
    with serving(chat_model) as served:
        response = served.send(COMPLETE, ENDLESS | {"stream": True, "n": 128}).getresponse()
        served.process.send_signal(signal.SIGINT)
        wait_until(lambda: "LISTEN" not in [each.status for each in served.sockets()])
        served.process.send_signal(signal.SIGINT)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
        assert (served.process.wait(60), "Traceback" in served.log) == (0, False)


def test_a_server_that_has_died_during_the_load_is_not_announced():
    settings = Settings("tiny", {}, access.Access())
    with ServerProcess(settings) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        server.stop(at_once=True)
        with pytest.raises(core.ArchfitError, match="ended with status -9"):
            server.hand_over(listener)


@pytest.mark.parametrize("victim", ["engine", "http"])
def test_neither_process_outlives_the_other(chat_model, victim):
    with serving(chat_model) as served:
        response = served.send(COMPLETE, ENDLESS | {"stream": True}).getresponse()
        family = psutil.Process(served.process.pid).children(recursive=True)
        if victim == "engine":
            served.process.kill()
            assert "hung up" in events_in(response.read().decode())[-1]["error"]["message"]
        else:
            next(each for each in family if each.net_connections()).kill()
            assert served.process.wait(60) == 2
            assert "the server's process ended with status -9" in served.log
        wait_until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_command_that_it_prints_works(server):
    command = (
        server.banner.splitlines()[-1].removeprefix("try").replace("Hello", saying("</think>Hi."))
    )
    environment = os.environ | {"ARCHFIT_API_KEY": KEY, "no_proxy": "*"}
    printed = subprocess.run(command, shell=True, env=environment, capture_output=True).stdout
    assert json.loads(printed)["choices"][0]["message"]["content"] == "Hi."


def test_mistakes_are_named_before_the_model_loads(server, archfit, monkeypatch):
    monkeypatch.delenv("ARCHFIT_API_KEY", raising=False)
    for options, problem in [
        (["--port", server.port], f"port {server.port} is in use"),
        (["--host", "0.0.0.0"], "set --api-key"),
        (["--api-key", ""], "not empty"),
        (["--default-chat-template-kwargs", "[]"], "a JSON object"),
    ]:
        status, _, errors = archfit("serve", "/no/such/model", *options)
        assert (status, problem in errors) == (2, True), errors
