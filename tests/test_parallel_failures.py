"""Ranks that fail or leave. A function that takes `rank` runs on each of them."""

import os
import signal
import threading
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import core
from core.engine.network import Network
from core.ranks import Ranks
from support.ranks import PROMPTS, World, part_of, refusal


def fail_after_the_last_collective(rank, folder):
    """As when NCCL is aborted: its kernels end without an error, and leave garbage."""
    with part_of(folder) as llm:
        ranks, gather = llm.selection.ranks, Ranks.all_gather

        def cut_off(x):
            gathered = gather(ranks, x)
            ranks.fail(ZeroDivisionError("by design"))
            return gathered

        with mock.patch.object(ranks, "all_gather", cut_off):
            return refusal(next, llm.stream([1, 2], 1))


def test_no_token_comes_from_a_step_that_was_cut_off(hybrid, tmp_path):
    with World(1, tmp_path) as ranks:
        (problem,) = ranks.run(fail_after_the_last_collective, hybrid)
    assert problem == "rank 0 failed: ZeroDivisionError: by design"


def break_down(rank, folder, how):
    """The last rank does, in the middle of a step."""

    def mix(*_):
        if how == "raises":
            raise ZeroDivisionError("by design")
        os.kill(os.getpid(), {"dies": signal.SIGKILL, "freezes": signal.SIGSTOP}[how])

    silence = timedelta(seconds=5 if how == "freezes" else 60)
    with mock.patch("core.ranks.watchdog.HEARTBEAT_TIMEOUT", silence), part_of(folder) as llm:
        network = llm._loop.engine._runner._network
        if rank == dist.get_world_size() - 1:
            network.run = lambda tokens, _: Network.run(network, tokens, mix)
        with pytest.raises(Exception) as caught:  # noqa: PT011 - it is the result
            llm.generate(PROMPTS, 4)
        return caught.value, refusal(llm.logits, [1])


def test_a_rank_that_fails_in_a_step_ends_the_others_and_tells_why(four, tiny):
    *others, (own, _) = four.run(break_down, tiny("llama")[0], "raises")
    assert str(own) == "the engine failed with ZeroDivisionError: by design"
    for error, later in others:
        assert isinstance(error, core.ArchfitError)
        assert str(error) == later == "rank 3 failed: ZeroDivisionError: by design"


@pytest.mark.parametrize(("how", "size"), [("dies", 4), ("freezes", 2)])
def test_a_dead_rank_ends_the_others(tiny, tmp_path, how, size):
    with World(size, tmp_path) as ranks:
        *others, last = ranks.start(break_down, tiny("llama")[0], how)
        for future in others:
            error, _ = future.result(100)  # a sum alone would wait for ten minutes
            assert isinstance(error, core.ArchfitError)
            assert str(error).startswith("a rank has died, or does not answer")
    assert isinstance(last.exception(100), BrokenProcessPool)


def leave_early(rank, folder):
    with part_of(folder) as llm:
        problem = refusal(llm.generate, [1]) if rank else None
    return problem, [thread.name for thread in threading.enumerate() if "archfit" in thread.name]


def test_a_rank_that_closes_early_leaves_none_waiting(four, tiny):
    results = four.run(leave_early, tiny("llama")[0])
    assert results == [(None, []), *[("rank 0 has closed its LLM", [])] * 3]
