"""`archfit bench --url`, against a real server and against one that misbehaves."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from core.cli.bench.client import Reply, Run
from core.cli.bench.over_http import figures_of
from core.cli.bench.workload import Workload
from support.models import write_config
from support.server import KEY
from support.templates import needs_templates

TOKEN = 'data: {"choices": [{"text": "a"}], "usage": null}\n\n'
SIZES = ["--input-tokens", 5, "--output-tokens", 2, "--repeats", 1]


def usage(tokens):
    return f'data: {{"choices": [], "usage": {{"completion_tokens": {tokens}}}}}\n\n'


GOOD = TOKEN * 2 + usage(2) + "data: [DONE]\n\n"


@contextlib.contextmanager
def mock_server(stream=GOOD, status=200, names=("other",), together=1, missing_bytes=0):
    """Give its address and the requests so far. It answers only once `together` are waiting."""
    requests, barrier = [], threading.Barrier(together, timeout=30)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, json.dumps({"data": [{"id": name} for name in names]}))

        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            barrier.wait()
            self.answer(status, stream, missing_bytes)

        def answer(self, code, text, missing=0):
            self.send_response(code)
            self.send_header("content-length", len(text) + missing)
            self.end_headers()
            self.wfile.write(text.encode())

        def handle(self):
            with contextlib.suppress(ConnectionError):  # After one error, all clients leave.
                super().handle()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.fixture
def bench(archfit, tmp_path, monkeypatch):
    """Runs the command on a config that has nothing but a vocabulary, and forbids a device."""
    monkeypatch.delenv("ARCHFIT_API_KEY", raising=False)
    monkeypatch.setattr("core.selection.select.resolve_device", None)
    write_config(tmp_path, {"text_config": {"vocab_size": 50}})
    return lambda url, *options: archfit("bench", tmp_path, "--url", url, *SIZES, *options)


@needs_templates
def test_it_measures_a_real_server(bench, server, monkeypatch):
    status, _, err = bench(server.url)
    assert status == 2
    assert "answered 401" in err
    assert "ARCHFIT_API_KEY" in err

    def generated():
        server.wait_until_idle()
        return server.metric("vllm:generation_tokens_total")

    monkeypatch.setenv("ARCHFIT_API_KEY", KEY)
    before = generated()
    result = json.loads(bench(server.url, "--requests", 5, "--max-batch", 2, "--json")[1])
    assert (result["format_version"], result["mode"], result["concurrency"]) == (2, "http", 2)
    assert result["output_tokens_per_s"] * result["time_s"] == pytest.approx(5 * 2)
    assert generated() - before == (2 + 5) * 2

    out = bench(f"{server.url}/v1/", "--batch", 3)[1]
    for words in (f"org/tiny at {server.url}\n", "3 at a time", "between tokens  median"):
        assert words in out
    assert "answered 400: prompt is too long" in bench(server.url, "--input-tokens", 9000)[2]


def test_the_requests_are_the_workloads(bench, tmp_path):
    with mock_server(names=["other", str(tmp_path)]) as (url, requests):
        assert bench(url, "--requests", 3, "--max-batch", 1, "--repeats", 2)[0] == 0
    prompts = Workload(3, 5, 2).prompts(50)
    assert [each.pop("prompt") for each in requests] == prompts[:1] + prompts * 2
    salts = [each.pop("cache_salt") for each in requests]
    assert [salts.index(salt) for salt in salts] == [0, 1, 1, 1, 4, 4, 4]  # one for each run
    assert requests[0] == {
        "model": str(tmp_path),
        "max_tokens": 2,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(("option", "clients"), [(["--batch", 110], 110), (["--requests", 64], 32)])
def test_all_clients_are_connected_at_once(bench, option, clients):
    with mock_server(together=clients) as (url, _):
        assert json.loads(bench(url, *option, "--json")[1])["concurrency"] == clients


def test_comments_other_line_ends_and_events_that_span_reads(bench):
    long_token = TOKEN.replace('"a"', json.dumps("a" * 2**20)).replace("data: ", "data:")
    with mock_server((": ping\n\n" + long_token + usage(2)).replace("\n", "\r\n")) as (url, _):
        status, out, _ = bench(url)
    assert status == 0
    assert "each reply came in one chunk" in out


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ({"stream": TOKEN + usage(1)}, "had 1 tokens instead of 2"),
        ({"stream": TOKEN * 2}, "ended without its usage"),
        ({"stream": TOKEN + 'data: {"error": {"message": "NaN"}}\n\n'}, "middle of a reply: NaN"),
        ({"stream": "data: [1\n\n"}, "no JSON object: [1"),
        ({"stream": '{"choices": []}'}, "streamed no text"),
        ({"stream": TOKEN, "missing_bytes": 9}, "/v1/completions broke"),
        ({"stream": "<p>\x1b[2J\nbusy", "status": 503}, "answered 503: <p>\\u001b[2J busy"),
        ({"names": []}, "lists no model"),
    ],
)
def test_a_faulty_server_gives_one_error_and_no_figures(bench, behaviour, message):
    with mock_server(**behaviour) as (url, _):
        status, out, err = bench(url, "--batch", 2)
    assert (status, out) == (2, "")
    assert message in err


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "no server answers at http://127.0.0.1:"),
        (["--device", "cpu", "--real-weights"], "--url takes no --device or --real-weights"),
        (["--max-context", "auto"], "--url takes no --max-context"),
        (["--batch", 2, "--max-batch", 2], "drop --max-batch"),
        (["--max-batch", 0], "max_batch must be"),
        (["--repeats", 0], "repeats must be"),
    ],
)
def test_what_cannot_be_measured_is_refused(bench, dead_url, options, message):
    status, _, err = bench(dead_url, *options)
    assert status == 2
    assert message in err


def test_a_malformed_address_or_key_is_refused(bench, dead_url, monkeypatch):
    for url in ("", dead_url.removeprefix("http://"), f"{dead_url}x", f"{dead_url}?a"):
        assert "--url takes a plain address" in bench(url)[2]
    monkeypatch.setenv("ARCHFIT_API_KEY", "two\nlines")
    assert "the API key must be ASCII" in bench(dead_url)[2]


def test_rates_are_the_median_runs_and_latencies_are_over_all_replies():
    runs = [
        Run(9.0, [Reply(10.0, [11.0, 12.0, 14.0])]),
        Run(2.0, [Reply(20.0, [22.0, 25.0, 29.0])]),
        Run(1.0, [Reply(30.0, [42.0, 47.0, 62.0])]),
    ]
    figures = figures_of(runs, Workload(1, 7, 3))
    rates = [figures[f"{name}_per_s"] for name in ("requests", "output_tokens", "total_tokens")]
    assert rates == [0.5, 1.5, 5]
    assert figures["first_token_s"] == pytest.approx({"median": 2, "p99": 11.8})
    assert figures["between_tokens_s"] == pytest.approx({"median": 3.5, "p99": 14.5})
