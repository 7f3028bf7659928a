"""The loop that turns token ids into more token ids, and the turns that callers take at it."""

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
from core.engine.pool import Pool, Sequence
from core.engine.runner import Flight, Runner, give_memory_back
from core.engine.sampling import Sampling
from core.engine.scheduler import Scheduler, Step
from core.engine.warm_up import warm_up
from core.errors import ArchfitError, summarize
from core.model.layers import Model
from core.selection.ahead import tune_ahead
from core.selection.selection import Selection

T = TypeVar("T")

_POLL_SECONDS = 0.005


class Engine:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self.lock = threading.RLock()
        """Taken for each step. A caller that holds it for longer has the engine to itself."""

        self.pool = Pool(selection.memory.max_batch, selection.memory.kv_pages, model.page_size)
        self.runs_ahead = selection.device.is_gpu
        """Whether a step is launched before the last one's tokens are read."""

        self._model, self._device = model, selection.device.torch_device
        self._stream = torch.cuda.default_stream(self._device) if selection.device.is_gpu else None
        self._needs_sweep = False
        self._runner: Runner | None = None
        callers_error = sys.exception()
        try:
            tune_ahead(selection)
            self._runner = self._on_device(Runner, selection, model, read)
            if selection.device.is_gpu:
                warm_up(self, selection, model)
                selection.pools.restart_count()
        except BaseException as error:
            _forget_frames(error, callers_error)
            with contextlib.suppress(Exception):  # a broken device must not hide what broke it
                self.close()
                give_memory_back(selection)
            if isinstance(error, ArchfitError) or not isinstance(error, Exception):
                raise
            raise ArchfitError(  # kernels compile at their first launch
                f"the chosen backends failed to start ({summarize(error)}); the plan shows "
                'which they are, and force="reference" does without them'
            ) from error

    def agreeing(self, method: str) -> contextlib.AbstractContextManager[dict[str, object]]:
        """Around the checks of a call's arguments. Gives a place for what ranks must agree on."""
        return contextlib.nullcontext({})

    def generate(
        self, sequences: list[Sequence], sampling: Sampling, patience: float = 0
    ) -> Generator[Step]:
        """Extend the sequences until each has finished. Yields every step once it has landed."""
        scheduler = Scheduler(self.pool, sequences, self._model.max_step_tokens, patience)
        flight: Flight | None = None
        # Someone waits for a lone sequence's first token, so no launch may hold that one up.
        is_awaited = len(sequences) == 1

        def launch(runner: Runner, last: Flight | None) -> Flight | None:
            step = scheduler.next_step(last.step if last else None)
            return runner.launch(step, sampling, last) if step else None

        def advance(runner: Runner) -> Step | None:
            nonlocal flight, is_awaited
            landing, flight = flight or launch(runner, None), None
            if landing is None:
                return None
            if is_awaited and landing.step.due:
                is_awaited = False
            elif self.runs_ahead:
                flight = launch(runner, landing)
            self._land(landing, sampling)
            return landing.step

        with self._call(sequences):
            while (landed := self.take_turn(advance)) or scheduler.is_waiting:
                if landed:
                    yield landed
                else:
                    time.sleep(_POLL_SECONDS)

    def logits(self, tokens: list[int]) -> Tensor:
        """float32 [tokens, vocabulary], on the CPU."""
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

        with self._call([sequence]):
            self.take_turn(fill)
        return out

    def take_turn(self, work: Callable[[Runner], T]) -> T:
        with self.lock:
            runner = self._require_open()
            if self._needs_sweep:
                self._needs_sweep = False
                self.pool.sweep()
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

    def _land(self, flight: Flight, sampling: Sampling) -> None:
        for index, token in zip(flight.step.due, flight.land(), strict=True):
            sequence = flight.step.sequences[index]
            if sequence.finish_reason:  # it had stopped before this step, which ran ahead
                continue
            sequence.tokens.append(token)
            if token in sampling.stop_tokens:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) == sequence.limit:
                sequence.finish_reason = "length"
            if sequence.finish_reason:
                self.pool.release(sequence)

    @contextlib.contextmanager
    def _call(self, sequences: list[Sequence]) -> Iterator[None]:
        """A call that is cut short takes its sequences with it."""
        try:
            yield
        except BaseException:
            self._abandon(sequences)
            raise

    def _abandon(self, sequences: list[Sequence]) -> None:
        # The garbage collector may get here in any thread, in the middle of another call's
        # step. So this only marks them, and the next turn takes their leases back.
        for sequence in sequences:
            sequence.finish_reason = sequence.finish_reason or "abandoned"
        self._needs_sweep = True

    def _on_device(self, work: Callable[..., T], *arguments: object) -> T:
        """One stream for every caller, which orders a page's last use before its next."""
        place = contextlib.nullcontext() if self._stream is None else _on_stream(self._stream)
        exact = torch.autocast(self._device.type, enabled=False)
        with explaining_shortage(self._device), place, torch.inference_mode(), exact:
            return work(*arguments)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """The device comes first. Going back to a stream of GPU 0 would open a context there."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _forget_frames(error: BaseException | None, callers_error: BaseException | None) -> None:
    """Or whoever keeps the error, as a prompt or a notebook does, keeps a half-loaded model.

    Even a cleared frame holds its function's closure, so a traceback stays only as text.
    """
    while error is not None and error is not callers_error and error.__traceback__ is not None:
        error.add_note("Raised in:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
