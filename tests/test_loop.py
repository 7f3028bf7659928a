"""Many callers on one loop: jobs, threads, failures, forks and the end of the process."""

import asyncio
import gc
import math
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from rich.console import Console

import core
from core.engine.runner import Runner
from core.engine.sequence import Sequence
from support.loop import assert_all_returned, held, wait_until
from support.models import random_tokens

PROMPT = random_tokens(9)


@pytest.fixture(scope="module")
def llm(hybrid):
    with core.LLM(hybrid, device="cpu", max_batch=2) as llm:
        yield llm


def joined(pieces):
    return [token for piece in pieces for token in piece.token_ids], pieces[-1].finish_reason


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sixteen_threads_share_their_steps_and_get_their_own_tokens(tiny, device):
    together = threading.Barrier(16)

    def ask(index, barrier=None):
        keywords = {
            "temperature": 0.1 * index,
            "top_k": [None, 5, 50][index % 3],
            "top_p": [1, 0.9][index % 2],
            "min_p": 0.01 * (index % 5),
            "presence_penalty": 0.5 * (index % 4),
            "repetition_penalty": 1 + 0.2 * (index % 3 == 1),
            "logit_bias": {index: 1.5} if index % 5 == 0 else None,
            "seed": index,
        }
        if barrier:
            barrier.wait()
        return llm.generate(random_tokens(3 + index, index), 48, **keywords)[0].token_ids

    with core.LLM(tiny("llama")[0], device=device, dtype="float32") as llm:
        alone = list(map(ask, range(16)))
        assert llm.stats()["steps"] == 16 * 48
        with ThreadPoolExecutor(16) as threads:
            assert list(threads.map(ask, range(16), [together] * 16)) == alone
        assert llm.stats()["steps"] - 16 * 48 <= 1.5 * 48


def test_a_job_can_be_awaited_iterated_and_read_again(llm):
    async def read(job):
        return [piece async for piece in job]

    async def read_twice(job):
        return await asyncio.gather(read(job), read(job))

    (whole,) = llm.generate(PROMPT, 12)
    job = llm.submit(PROMPT, 12)
    first, second = asyncio.run(read_twice(job))
    assert first == second == list(job) == list(llm.stream(PROMPT, 12))
    assert joined(first) == (whole.token_ids, "length")
    assert job.result() == whole
    assert whole.prompt_tokens == len(PROMPT)


def test_a_cancelled_job_keeps_its_tokens_and_frees_its_slot(llm):
    (whole,) = llm.generate(PROMPT, 20)
    with held(llm) as gate:
        jobs = [llm.submit(PROMPT, 20) for _ in range(4)]
        with pytest.raises(TimeoutError):
            jobs[0].result(timeout=0.01)
        gate.release(6)
        next(iter(jobs[0]))
        jobs[0].cancel(), jobs[3].cancel()
    running, _, last, waiting = results = [job.result() for job in jobs]
    assert running.token_ids == whole.token_ids[: len(running.token_ids)] != []
    assert [each.finish_reason for each in results] == [
        "cancelled",
        "length",
        "length",
        "cancelled",
    ]
    assert (last, waiting.token_ids) == (whole, [])
    assert joined(list(jobs[0])) == (running.token_ids, "cancelled")
    jobs[1].cancel()
    assert jobs[1].result() == whole
    assert_all_returned(llm)


def test_stats_count_what_waits_and_what_has_been_done(hybrid):
    with core.LLM(hybrid, device="cpu", max_batch=2) as llm:
        with held(llm) as gate:
            jobs = [llm.submit(PROMPT, 5) for _ in range(3)]
            wait_until(lambda: llm.stats()["waiting"] == 3)
            gate.release(4)
            wait_until(lambda: (llm.stats()["running"], llm.stats()["waiting"]) == (2, 1))
            assert llm.stats()["used_kv_pages"] == 2
        for job in jobs:
            job.result()
        stats = llm.stats()
    assert 10 <= stats.pop("steps") <= 11
    assert stats.pop("kv_pages") == llm.selection.memory.kv_pages
    idle = dict.fromkeys(("running", "waiting", "used_kv_pages", "preemptions"), 0)
    idle |= {"drafted_tokens": 0, "accepted_tokens": 0}
    assert stats == idle | {"prompt_tokens": 27, "cached_tokens": 0, "generated_tokens": 15}


def test_a_reader_whose_event_loop_has_gone_does_no_harm(llm):
    with held(llm) as gate:
        job, event_loop = llm.submit(PROMPT, 20), asyncio.new_event_loop()
        gate.release(2)
        event_loop.run_until_complete(anext(pieces := aiter(job)))
        event_loop.close()
    assert job.result().finish_reason == "length"
    asyncio.run(pieces.aclose())


def test_an_exception_in_the_loop_reaches_every_kind_of_reader(llm, monkeypatch):
    async def read(job):
        return [piece async for piece in job]

    with held(llm) as gate, monkeypatch.context() as patch:
        jobs = [llm.submit(PROMPT, 5) for _ in range(3)]
        patch.setattr(Runner, "sample", lambda *_: 1 / 0)
        gate.release(3)
        for job, use in zip(
            jobs, [core.Job.result, list, lambda j: asyncio.run(read(j))], strict=True
        ):
            with pytest.raises(core.ArchfitError, match="engine failed with ZeroDivisionError"):
                use(job)
    assert llm.submit(PROMPT, 5).result().finish_reason == "length"


def test_closing_fails_unfinished_jobs_and_keeps_finished_ones(hybrid):
    llm = core.LLM(hybrid, device="cpu", max_batch=1)
    whole = (done := llm.submit(PROMPT, 2)).result()
    with ThreadPoolExecutor(3) as threads:
        with held(llm):
            results = [threads.submit(llm.submit(PROMPT, 99).result) for _ in range(2)]
            threads.submit(llm.close)
            wait_until(lambda: llm._loop._is_stopping)
        assert {str(result.exception()) for result in results} == {"this LLM has been closed"}
    assert done.result() == whole
    with pytest.raises(core.ArchfitError, match="closed"):
        llm.submit(PROMPT)


def test_closing_ends_a_step_at_its_next_layer_and_puts_off_a_second_interrupt(hybrid):
    llm, ran, interrupted = core.LLM(hybrid, device="cpu"), [], threading.Event()
    network = llm._loop.engine._runner._network

    def slow_block(x, residual, mix):
        ran.append(x)
        wait_until(
            lambda: network.is_abandoned and sys._current_frames()[main].f_code.co_name == "wait"
        )
        signal.pthread_kill(main, signal.SIGINT)
        interrupted.wait()
        return x

    def interrupt(*_):
        interrupted.set()
        raise KeyboardInterrupt

    network._blocks, main = [slow_block] * 2, threading.main_thread().ident
    job, handler = llm.submit(PROMPT), signal.signal(signal.SIGINT, interrupt)
    try:
        wait_until(lambda: ran)
        with pytest.raises(KeyboardInterrupt):
            llm.close()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (len(ran), llm._loop._thread.is_alive()) == (1, False)
    with pytest.raises(core.ArchfitError, match="closed"):
        job.result()


def test_any_number_is_a_timeout(llm):
    with held(llm):
        job = llm.submit(PROMPT, 9)
        for timeout in (-1, 0, 0.001):
            with pytest.raises(TimeoutError):
                job.result(timeout)
        for timeout in (math.nan, "1"):
            with pytest.raises(core.ArchfitError, match="timeout must be"):
                job.result(timeout)
    assert job.result(math.inf).finish_reason == "length"


def test_generate_reports_a_failure_without_waiting_for_earlier_prompts(llm, monkeypatch):
    def fail_the_second(self, token):
        self.fail("a fault") if self.prompt_length == 1 else self.tokens.append(token)

    monkeypatch.setattr(Sequence, "append", fail_the_second)
    with held(llm) as permits:
        permits.release(2)
        with pytest.raises(core.ArchfitError, match="prompt 1 failed: a fault"):
            llm.generate([PROMPT, [1]], 99)
    assert_all_returned(llm)


def test_a_job_keeps_its_llm_alive_and_nothing_else_does(hybrid):
    job = core.LLM(hybrid, device="cpu").submit(PROMPT, 30)
    thread, engine = job._publisher._thread, weakref.ref(job._publisher.engine)
    gc.collect()
    assert job.result().finish_reason == "length"
    del job
    assert not thread.is_alive()
    assert engine() is None


def test_a_busy_llm_does_not_keep_the_process_alive(hybrid):
    program = f"""
import core
llm = core.LLM({str(hybrid)!r}, device="cpu", max_batch=1)
jobs = [llm.submit([1], 250) for _ in range(5000)]
next(iter(jobs[0]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_gets_an_error_and_leaves_the_parent_whole(llm):
    with held(llm):
        job, stream = llm.submit(PROMPT, 5), llm.stream(PROMPT, 5)
        calls = [llm.generate, llm.stream, llm.submit, llm.logits, llm.tokenize]
        uses = [job.result, job.cancel, llm.stats, lambda: list(job), lambda: next(stream)]
        if (child := os.fork()) == 0:
            refused = 0
            try:
                for use in [*uses, *(lambda call=call: call(PROMPT) for call in calls)]:
                    with pytest.raises(core.ArchfitError, match="process that loaded it"):
                        use()
                    refused += 1
                llm.close()
            finally:
                os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 10
    assert joined(list(stream)) == (job.result().token_ids, "length")


@pytest.mark.parametrize(
    ("is_terminal", "quiet", "is_shown"), [(True, 0, True), (False, 0, False), (True, 600, False)]
)
def test_long_work_shows_a_bar_on_a_terminal(
    llm, monkeypatch, capsys, is_terminal, quiet, is_shown
):
    console = Console(stderr=True, force_terminal=is_terminal, force_interactive=is_terminal)
    monkeypatch.setattr("core.engine.progress.Console", lambda stderr: console)
    monkeypatch.setattr("core.engine.progress._QUIET_SECONDS", quiet)
    monkeypatch.setattr("core.engine.progress._REFRESH_SECONDS", 0.001)
    llm.generate([PROMPT] * 3, 20)
    out, err = capsys.readouterr()
    assert out == ""
    assert re.search(r"generating.* of 3 done, [\d,]+ tokens/s", err) if is_shown else err == ""


def test_following_needs_ranks(llm):
    with pytest.raises(core.ArchfitError, match="ranks after the first"):
        llm.follow()
