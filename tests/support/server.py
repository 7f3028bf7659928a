"""A real `archfit serve` on a scripted model, at a free port of the loopback address."""

import contextlib
import http.client
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from core.server.access import Access, listen
from core.server.run import Server
from core.server.service import Service
from support import scripted, warm_python
from support.loop import hosted, wait_until
from support.models import write_checkpoint
from support.templates import template, write_chat_tokenizer

KEY = "a-key"
_LIBRARIES = (*warm_python.TORCH, "fastapi", "uvicorn")

WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 12}, "days": {"enum": [1, 2, 3]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
"""A completion that takes some seconds."""


def ask(reply):
    """A chat to which the scripted model gives that reply."""
    return [{"role": "user", "content": scripted.saying(reply)}]


def write_model(folder, name="qwen3_5_think", tags="added", context=8192):
    """A tiny model with a real chat template. Its tokens are single bytes."""
    sizes = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    write_checkpoint("qwen2", folder, max_position_embeddings=context, **sizes)
    return write_chat_tokenizer(folder, template(name), tags)


def uncached():
    """A field that gives a request no hit, so that its usage equals that of its twin."""
    return {"cache_salt": secrets.token_hex()}


def xml_call(name, **arguments):
    """A call as Qwen3.5 writes it."""
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


class Served:
    def __init__(self, process, log, banner):
        self.process, self._log, self.banner = process, log, banner
        self.port = int(re.search(r"http://127.0.0.1:(\d+)", banner)[1])
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log.read_text()

    def sockets(self):
        """The internet sockets of all its processes."""
        first = psutil.Process(self.process.pid)
        return [
            each for process in [first, *first.children()] for each in process.net_connections()
        ]

    def send(self, path, body=None, headers=None, method=None):
        """Give the connection, whose response is still to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"authorization": f"Bearer {KEY}"} | (headers or {})
        given = {name: value for name, value in headers.items() if value is not None}
        connection.request(method or ("GET" if body is None else "POST"), path, data, given)
        return connection

    def call(self, path, body=None, headers=None, method=None):
        """Give the status, and the body as JSON, as a stream's events or as text."""
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            text, kind = response.read().decode(), response.getheader("content-type")
        if kind.startswith("text/event-stream"):
            return response.status, events_in(text)
        return response.status, json.loads(text) if "json" in kind else text

    def metric(self, name):
        """The sum of the samples whose line starts so."""
        lines = self.call("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def wait_until_idle(self):
        gauges = ("vllm:num_requests_", "vllm:kv_cache_usage_perc")
        wait_until(lambda: not self.metric(gauges))


def events_in(text):
    data = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


@contextlib.contextmanager
def serving(folder, *options, launcher=()):
    """`launcher` is the arguments that go between Python and the program, such as torchrun's."""
    program = [*launcher, "-m", scripted.__name__] if launcher else ["-P", scripted.__file__]
    command = [sys.executable, *program, "serve", str(folder), "--port", "0", "--device", "cpu"]
    command += map(str, options)
    environment = os.environ | {"ARCHFIT_API_KEY": KEY, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.NamedTemporaryFile() as log:
        keywords = {"env": environment, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        if launcher:
            process = subprocess.Popen(command, **keywords)
        else:
            process = warm_python.Popen(command, _LIBRARIES, **keywords)
        with process:
            try:
                banner = ""
                while "\ntry " not in banner:
                    line = process.stdout.readline()
                    assert line, Path(log.name).read_text()
                    banner += line
                yield Served(process, Path(log.name), banner)
            finally:
                process.terminate()
                try:
                    process.wait(60)
                finally:
                    process.kill()


@contextlib.contextmanager
def in_this_process(llm):
    """A server whose limits and engine a test can reach."""
    with hosted(llm) as remote, listen("127.0.0.1", 0, may_be_public=False) as listener:
        server = Server(Service(remote, "tiny", {}), Access(api_key=KEY))
        served = Served(server, None, f"http://127.0.0.1:{listener.getsockname()[1]}")
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield served
        finally:
            server.should_exit = True
            thread.join()
