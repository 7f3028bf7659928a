"""Processes that stand by as ranks, and run a test module's functions together."""

import functools
import gc
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

import core
from support import ROOT
from support.models import random_tokens

TOKENS = [*random_tokens(20), 0, 199]
PROMPTS = [random_tokens(count, seed=count) for count in (3, 40, 17)]

_PATIENCE = 300

_CONTEXT = multiprocessing.get_context("forkserver")  # so torch is imported once for all ranks
_CONTEXT.set_forkserver_preload(["pytest", "core.engine.llm"])
_names_in = functools.cache(runpy.run_path)


class World:
    """Each has initialized a process group, as a caller of ours may."""

    def __init__(self, size, folder, backend="gloo"):
        self._ranks = [ProcessPoolExecutor(1, _CONTEXT) for _ in range(size)]
        cache = os.environ["ARCHFIT_CACHE_DIR"]
        self._pids = self.run(_join, size, folder / "store", backend, cache)

    def start(self, function, *arguments, **keywords):
        """`function(rank, ...)` on each rank, as futures."""
        place = (function.__code__.co_filename, function.__name__)
        return [
            process.submit(_call, *place, rank, *arguments, **keywords)
            for rank, process in enumerate(self._ranks)
        ]

    def run(self, function, *arguments, **keywords):
        futures = self.start(function, *arguments, **keywords)
        return [_to_tensors(future.result(_PATIENCE)) for future in futures]

    def errors(self, function, *arguments, **keywords):
        futures = self.start(function, *arguments, **keywords)
        return [future.exception(_PATIENCE) for future in futures]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in multiprocessing.active_children():
            if process.pid in self._pids:
                os.kill(process.pid, signal.SIGKILL)  # whatever it waits for
        for process in self._ranks:
            process.shutdown()


def part_of(folder, **keywords):
    return core.LLM(
        folder, **{"device": "cpu", "tensor_parallel": dist.get_world_size()} | keywords
    )


def refusal(call, *arguments, **keywords):
    with pytest.raises(core.ArchfitError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def load(rank, folder, *keywords_by_rank):
    with part_of(folder, **keywords_by_rank[rank] if keywords_by_rank else {}) as llm:
        return llm.selection.to_dict()


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", 2]
    command = [sys.executable, "-m", "torch.distributed.run", *where, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=ROOT, env=environment
    )
    assert done.returncode == 0, done.stderr
    return done


def _join(rank, size, store, backend, cache):
    os.environ.update(ARCHFIT_CACHE_DIR=cache, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    gc.freeze()  # or closing an LLM would look through all of torch, and copy its pages
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    return os.getpid()


def _call(file, name, /, *arguments, **keywords):
    """By its file, since a test module has no name that it could be imported by."""
    result = _names_in(file)[name](*arguments, **keywords)
    if not isinstance(result, dict):
        return result
    # A tensor would travel as a handle to shared memory.
    return {key: v.numpy() if torch.is_tensor(v) else v for key, v in result.items()}


def _to_tensors(result):
    if not isinstance(result, dict):
        return result
    return {key: torch.tensor(v) if hasattr(v, "ndim") else v for key, v in result.items()}
