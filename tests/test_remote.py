"""A RemoteLLM gives what its LLM gives, and either side may go away."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import attrs
import pytest

import core
from support.loop import assert_all_returned, held, hosted, wait_until
from support.manual import Page
from support.scripted import FAIL, saying, scripted
from support.server import WEATHER, ask, xml_call
from support.templates import needs_templates

pytestmark = needs_templates


@pytest.fixture(scope="module")
def llm(chat_model):
    with scripted(chat_model), core.LLM(chat_model, device="cpu", max_batch=4) as loaded:
        yield loaded


@pytest.fixture
def remote(llm):
    with hosted(llm) as connected:
        yield connected
    assert_all_returned(llm)


@pytest.mark.parametrize(
    ("prompt", "keywords"),
    [
        ([1, 2, 3], {"temperature": 1.0, "seed": 1, "logprobs": 2, "prompt_logprobs": 1}),
        (saying("é日本 STOP more"), {"stop": "STOP"}),
        (ask(f"Hm.</think>So.{xml_call('weather', days=2)}"), {"tools": [WEATHER]}),
        ("a", {"regex": "[a-c]{5}"}),
    ],
)
def test_a_reply_is_the_same_whole_and_in_pieces(llm, remote, prompt, keywords):
    def read(side):
        job = side.submit(prompt, 200, **keywords)
        return [attrs.astuple(piece) for piece in [*job, job.result()]], job.queue_seconds > 0

    assert read(remote) == read(llm)


def test_the_other_calls_are_the_same(llm, remote):
    def results(side):
        ids = side.tokenize(ask("é"), tools=[WEATHER], template_args={"enable_thinking": False})
        spelled = list(map(side.token_bytes, ids))
        return ids, side.detokenize(ids), spelled, side.stats(), side.sampling_defaults

    assert results(remote) == results(llm)


def test_a_tokenizer_without_a_decoder_of_its_own_is_asked_across(llm):
    with (
        mock.patch.object(llm._tokenizer, "info", llm._tokenizer.info._replace(decoder=None)),
        hosted(llm) as remote,
    ):
        assert remote.submit(saying("é 日本")).result().text == "é 日本"


def test_a_syntax_that_cannot_be_pickled_is_refused(llm):
    syntax = attrs.evolve(llm._calling.syntax, read_call=lambda _: None)
    ours, theirs = socket.socketpair()
    refused = pytest.raises(core.ArchfitError, match=r"cannot be sent to another process.*lambda")
    with ours, theirs, mock.patch.object(llm._calling, "syntax", syntax), refused:
        llm.host(ours)


def test_many_callers_get_their_own_replies(remote):
    words = [f"word {number}" for number in range(40)]
    with ThreadPoolExecutor(16) as threads:
        replies = threads.map(lambda word: remote.submit(saying(word)).result().text, words)
        assert list(replies) == words


def test_errors_keep_their_kind_and_leave_the_link_whole(remote):
    nested = []
    for _ in range(10**5):
        nested = [nested]
    for call, kind, problem in [
        (lambda: remote.submit("a" * 9000), core.PromptTooLong, "9000 tokens"),
        (lambda: remote.submit("a", regex="("), core.ArchfitError, "cannot be used"),
        (lambda: remote.submit(nested), core.ArchfitError, "nested too deeply"),
        (lambda: remote.submit(i for i in [1]), core.ArchfitError, "cannot be sent"),
        (lambda: remote.token_bytes(288), core.ArchfitError, "out of range"),
        (lambda: remote.tokenize("a", unknown=1), RuntimeError, "TypeError.*unknown"),
    ]:
        with pytest.raises(kind, match=problem):
            call()
    assert remote.submit(saying("ok")).result().text == "ok"


def test_a_failed_reply_first_gives_its_pieces(remote):
    pieces = iter(remote.submit(saying(f"ab{FAIL}")))
    assert [next(pieces).text, next(pieces).text] == ["a", "b"]
    with pytest.raises(core.ArchfitError, match="not finite"):
        next(pieces)


def test_a_cancelled_reply_keeps_its_tokens(llm, remote):
    with held(llm) as permits:
        job = remote.submit(saying("abcdefgh" * 99), 9999)
        permits.release(4)
        assert next(iter(job)).text == "a"
        job.cancel()
        remote.check_health()  # Messages are read in order, so the host has seen the cancellation.
    assert (job.result().finish_reason, job.result().text[0]) == ("cancelled", "a")


def test_closing_fails_its_jobs_and_the_llm_cancels_them(llm):
    before = llm.stats()["generated_tokens"]
    with held(llm), hosted(llm) as remote:
        job = remote.submit("a", 8000, ignore_eos=True)
    for use in (job.result, remote.stats):
        with pytest.raises(core.ArchfitError, match="has been closed"):
            use()
    assert_all_returned(llm)
    assert llm.stats()["generated_tokens"] - before <= 1


def test_a_host_that_hangs_up_fails_the_calls_and_jobs_that_wait(llm):
    ours, theirs = socket.socketpair()
    entered, go_on = threading.Event(), threading.Event()
    slow = mock.patch.object(llm, "stats", side_effect=lambda: entered.set() or go_on.wait())
    with ours, theirs, slow, held(llm), ThreadPoolExecutor(2) as threads:
        threads.submit(llm.host, ours)
        remote = core.RemoteLLM(theirs)
        job, call = remote.submit("a"), threads.submit(remote.stats)
        entered.wait()
        ours.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not remote.is_connected)
        go_on.set()
        for use in (job.result, call.result, remote.check_health, lambda: core.RemoteLLM(theirs)):
            with pytest.raises(core.ArchfitError, match="hung up"):
                use()
    assert_all_returned(llm)


def test_the_example_in_the_manual(llm, chat_model, tmp_path):
    (block,) = (b for b in Page.at("docs/generation.md").blocks if "RemoteLLM(" in b.code)
    code = block.code.replace(
        '"HuggingFaceTB/SmolLM2-135M-Instruct"', f"'{chat_model}', device='cpu'"
    )
    (script := tmp_path / "example.py").write_text(code)
    printed = subprocess.check_output([sys.executable, script]).decode()
    assert printed == llm.generate("The capital of France is", 8)[0].text + "\n"


def test_a_host_in_a_daemon_thread_lets_the_program_end(chat_model):
    code = f"""
import core, socket, threading
ours, theirs = socket.socketpair()
llm = core.LLM("{chat_model}", device="cpu")
threading.Thread(target=llm.host, args=[ours], daemon=True).start()
core.RemoteLLM(theirs).submit("a", 2).result()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
