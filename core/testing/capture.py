"""Checking a capturable backend: replays with new inputs, before and after a larger eager call."""

from typing import Any

import torch
from torch import Tensor

from core.isolation import Finding
from core.testing.exercises import Call
from core.testing.tensors import leaves
from core.testing.trial import Trial

_CANARY = 0xFF  # NaN in every float type


def check_capture(trial: Trial) -> None:
    """Capture and replay the trial's steps.

    It must run on a stream other than the default one. A failure can leave CUDA unusable.
    """
    canaries: list[Tensor] = []

    def run_eagerly(call: Call) -> tuple[Any, ...]:
        """Run the call, and return its arguments.

        If it outgrows a workspace and frees it, canaries fill that memory.
        """
        arguments = call.make_arguments()
        torch.cuda.empty_cache()
        trial.attempt(f"running {call.label}", lambda: call.apply(trial.op, *arguments))
        canaries.extend(_fill_freed_memory())
        return arguments

    graphs = [_Graph(trial, call, run_eagerly(call)) for call in trial.exercise.captured_calls()]
    for call in trial.exercise.largest():
        run_eagerly(call)
    for graph in graphs:
        graph.replay(" after a larger call")
        if canaries and torch.stack([canary.min() for canary in canaries]).min() != _CANARY:
            raise Finding(f"a replay of {graph.label} wrote to memory that had been freed")


class _Graph:
    def __init__(self, trial: Trial, call: Call, arguments: tuple[Any, ...]) -> None:
        self.label = call.label
        self._trial, self._call, self._arguments = trial, call, arguments
        self._graph = torch.cuda.CUDAGraph()
        self._result = trial.attempt(f"being captured with {call.label}", self._capture)
        self.replay()

    def replay(self, circumstance: str = "") -> None:
        trial, call = self._trial, self._call
        fresh = call.make_arguments()
        for ours, theirs in zip(leaves(self._arguments), leaves(fresh), strict=True):
            ours.copy_(theirs)
        trial.attempt(f"being replayed with {call.label}{circumstance}", self._graph.replay)
        when = f"in a replay of {call.label}{circumstance}"
        trial.compare(when, call, fresh, self._arguments, self._result)

    def _capture(self) -> Any:
        try:
            self._graph.capture_begin(capture_error_mode="thread_local")
            result = self._call.apply(self._trial.op, *self._arguments)
            self._graph.capture_end()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]  # torch adds a page of advice
            raise Finding(f"it cannot be captured with {self.label}: {cause}") from error
        return result


def _fill_freed_memory() -> list[Tensor]:
    """Fill every free block of torch's allocator with canaries. A freed workspace is among them."""
    stream = torch.cuda.current_stream()
    sizes = [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["stream"] == stream.cuda_stream and tuple(segment["segment_pool_id"]) == (0, 0)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    return [
        torch.full((size,), _CANARY, dtype=torch.uint8, device=stream.device)
        for size in sorted(sizes, reverse=True)
    ]
