"""The generation loop. Concurrent callers share it by taking a lock for each step."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from core.checkpoint.parameters import Read
from core.device.allocation import explaining_shortage
from core.engine.pool import CachePool, Sequence
from core.engine.runner import PendingStep, Runner, release_memory
from core.engine.sampling import Sampling
from core.engine.scheduler import Scheduler, Step
from core.engine.warm_up import warm_up
from core.errors import ArchfitError, summarize
from core.models.layers import Model
from core.selection.ahead import tune_ahead
from core.selection.selection import Selection

T = TypeVar("T")

_POLL_SECONDS = 0.005


class Engine:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self.lock = threading.RLock()
        """Held during each step. A caller that holds it for longer has the engine to itself."""

        self.pool = CachePool(
            selection.memory.max_batch, selection.memory.kv_pages, model.page_size
        )
        self.runs_ahead = selection.device.is_gpu
        """Whether a step is launched before the last one's tokens are read."""

        self._model, self._device = model, selection.device.torch_device
        self._stream = torch.cuda.default_stream(self._device) if selection.device.is_gpu else None
        self._needs_reclaim = False
        self._runner: Runner | None = None
        callers_error = sys.exception()
        try:
            tune_ahead(selection)
            self._runner = self._on_device(Runner, selection, model, read)
            if selection.device.is_gpu:
                warm_up(self, selection, model)
                selection.pools.restart_count()
        except BaseException as error:
            _drop_tracebacks(error, callers_error)
            with contextlib.suppress(Exception):  # a broken device must not hide what broke it
                self.close()
                release_memory(selection)
            if isinstance(error, ArchfitError) or not isinstance(error, Exception):
                raise
            raise ArchfitError(  # kernels compile at their first launch
                f"the chosen backends failed to start ({summarize(error)}); the plan shows "
                'which they are, and force="reference" does without them'
            ) from error

    def checking_arguments(
        self, method: str
    ) -> contextlib.AbstractContextManager[dict[str, object]]:
        """Wrap the validation of a call's arguments.

        The caller fills the dict with the values that must be equal on all ranks. An engine with
        one rank ignores them.
        """
        return contextlib.nullcontext({})

    def generate(
        self, sequences: list[Sequence], sampling: Sampling, preempt_after: float = 0
    ) -> Generator[Step]:
        """Extend the sequences until all have finished, and yield each step once it is read."""
        scheduler = Scheduler(self.pool, sequences, self._model.max_step_tokens, preempt_after)
        pending: PendingStep | None = None
        # A lone sequence's first token is returned before the next step is launched, to keep the
        # time to first token low.
        awaits_first_token = len(sequences) == 1

        def launch(runner: Runner, last: PendingStep | None) -> PendingStep | None:
            step = scheduler.next_step(last.step if last else None)
            return runner.launch(step, sampling, last) if step else None

        def advance(runner: Runner) -> Step | None:
            nonlocal pending, awaits_first_token
            current, pending = pending or launch(runner, None), None
            if current is None:
                return None
            if awaits_first_token and current.step.sample_indices:
                awaits_first_token = False
            elif self.runs_ahead:
                pending = launch(runner, current)
            self._append_tokens(current, sampling)
            return current.step

        with self._aborting_on_error(sequences):
            while (step := self.run_locked(advance)) or scheduler.is_waiting:
                if step:
                    yield step
                else:
                    time.sleep(_POLL_SECONDS)

    def logits(self, tokens: list[int]) -> Tensor:
        """Return the logits after every token, as float32 [tokens, vocabulary] on the CPU."""
        shape = (len(tokens), self._model.vocabulary)
        with explaining_shortage(self._device):
            out = torch.empty(shape, dtype=torch.float32, device="cpu")
        sequence = Sequence(tokens, limit=len(tokens))
        scheduler = Scheduler(self.pool, [sequence], self._model.max_step_tokens)

        def fill(runner: Runner) -> None:
            done = 0
            while done < len(tokens) and (step := scheduler.next_step()):
                for logits in runner.all_logits(step):
                    out[done : done + len(logits)] = logits
                    done += len(logits)
            self.pool.release(sequence)

        with self._aborting_on_error([sequence]):
            self.run_locked(fill)
        return out

    def run_locked(self, work: Callable[[Runner], T]) -> T:
        with self.lock:
            runner = self._require_open()
            if self._needs_reclaim:
                self._needs_reclaim = False
                self.pool.reclaim()
            return self._on_device(work, runner)

    def close(self) -> None:
        with self.lock:
            runner, self._runner = self._runner, None
            if runner is not None:
                runner.close()

    def _require_open(self) -> Runner:
        if self._runner is None:
            raise ArchfitError("this LLM has been closed")
        return self._runner

    def _append_tokens(self, pending: PendingStep, sampling: Sampling) -> None:
        for index, token in zip(pending.step.sample_indices, pending.read_tokens(), strict=True):
            sequence = pending.step.sequences[index]
            if sequence.finish_reason:  # It had stopped, but this step was already launched.
                continue
            sequence.tokens.append(token)
            if token in sampling.stop_tokens:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) == sequence.limit:
                sequence.finish_reason = "length"
            if sequence.finish_reason:
                self.pool.release(sequence)

    @contextlib.contextmanager
    def _aborting_on_error(self, sequences: list[Sequence]) -> Iterator[None]:
        """Abort the sequences if the call raises or its generator is closed."""
        try:
            yield
        except BaseException:
            self._abort(sequences)
            raise

    def _abort(self, sequences: list[Sequence]) -> None:
        # The garbage collector may get here in any thread, in the middle of another call's step. So
        # this only marks the sequences, and the next `run_locked` frees their pages.
        for sequence in sequences:
            sequence.finish_reason = sequence.finish_reason or "abandoned"
        self._needs_reclaim = True

    def _on_device(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work` on the stream that all callers share, so that reuses of a page are ordered."""
        place = contextlib.nullcontext() if self._stream is None else _on_stream(self._stream)
        no_autocast = torch.autocast(self._device.type, enabled=False)
        with explaining_shortage(self._device), place, torch.inference_mode(), no_autocast:
            return work(*arguments)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Set the device before the stream, or restoring the stream would open a context on GPU 0."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _drop_tracebacks(error: BaseException | None, callers_error: BaseException | None) -> None:
    """Drop the error's tracebacks, so that they do not keep a half-loaded model alive.

    A REPL or a notebook holds on to the last error.

    Even a cleared frame holds its function's closure, so a traceback stays only as text.
    """
    while error is not None and error is not callers_error and error.__traceback__ is not None:
        error.add_note("Raised in:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
