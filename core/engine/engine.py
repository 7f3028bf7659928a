"""The loop that turns token ids into more token ids, and the turns that callers take at it."""

import contextlib
import gc
import threading
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from core.checkpoint.parameters import Read
from core.engine.pool import Pool, Sequence
from core.engine.runner import Flight, Runner
from core.engine.sampling import Sampling
from core.engine.scheduler import Scheduler, Step
from core.errors import ArchfitError, OutOfMemoryError, summarize
from core.model.layers import Model
from core.selection.selection import Selection


class Engine:
    def __init__(self, selection: Selection, model: Model, read: Read) -> None:
        self.lock = threading.RLock()
        """Taken for each step. A caller that holds it for longer has the engine to itself."""

        self.pool = Pool(selection.memory.max_batch, selection.memory.kv_pages, model.page_size)
        self._model, self._device = model, selection.device.torch_device
        self._on_gpu = selection.device.is_gpu
        self._last_caller: Scheduler | None = None
        with self._on_device():
            self._runner: Runner | None = Runner(selection, model, read)
        if self._on_gpu:
            self._warm_up(selection.memory.max_batch)

    def generate(self, sequences: list[Sequence], sampling: Sampling) -> Generator[Step]:
        """Extend the sequences until each has finished. Yields every step once it has landed."""
        flight: Flight | None = None
        with self._call(sequences) as scheduler:
            while True:
                with self._turn(scheduler) as runner:
                    if flight is None:
                        if (step := scheduler.next_step()) is None:
                            return
                        flight = runner.launch(step, sampling)
                    # Queue the next decode first, so that the GPU never waits for the host.
                    ahead = None
                    if self._on_gpu and (step := scheduler.step_after(flight.step)):
                        ahead = runner.launch(step, sampling, flight.tokens)
                    self._land(flight, sampling)
                yield flight.step
                flight = ahead

    def logits(self, tokens: list[int]) -> Tensor:
        """float32 [tokens, vocabulary], on the CPU."""
        out = torch.empty(len(tokens), self._model.vocabulary, dtype=torch.float32, device="cpu")
        done = 0
        sequence = Sequence(tokens, limit=len(tokens))
        with self._call([sequence]) as scheduler, self._turn(scheduler) as runner:
            while done < len(tokens) and (step := scheduler.next_step()):
                for logits in runner.all_logits(step):
                    out[done : done + len(logits)] = logits
                    done += len(logits)
        return out

    def close(self) -> None:
        with self.lock:
            runner, self._runner = self._runner, None
            if runner is None:
                return
            if self._on_gpu:
                torch.cuda.synchronize(self._device)
            runner.close()
            gc.collect()
            if self._on_gpu:
                torch.cuda.empty_cache()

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

    def _warm_up(self, max_batch: int) -> None:
        """Run the largest step once: a failure shows at load, and later steps reuse its memory."""
        length = min(self._model.max_step_tokens, self._model.max_context)
        count = min(-(-self._model.max_step_tokens // length), max_batch)
        sequences = [Sequence([0] * length, limit=length + 1) for _ in range(count)]
        for _ in self.generate(sequences, Sampling()):
            pass

    @contextlib.contextmanager
    def _call(self, sequences: list[Sequence]) -> Iterator[Scheduler]:
        """However a call ends, its sequences end with it."""
        try:
            yield Scheduler(self.pool, sequences, self._model.max_step_tokens)
        finally:
            # The garbage collector may run this in any thread, in the middle of another call's
            # step. So it only marks them, and the next caller's sweep takes their leases back.
            for sequence in sequences:
                sequence.finish_reason = sequence.finish_reason or "abandoned"

    @contextlib.contextmanager
    def _turn(self, caller: Scheduler) -> Iterator[Runner]:
        with self.lock:
            if self._runner is None:
                raise ArchfitError("this LLM has been closed")
            if caller is not self._last_caller:
                self._last_caller = None
                self.pool.sweep()
                self._last_caller = caller
            with self._on_device():
                yield self._runner

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """One stream for every caller, which orders a page's last use before its next."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            if self._on_gpu:
                stack.enter_context(torch.cuda.device(self._device))
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(self._device)))
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise OutOfMemoryError(
                    f"{self._device} ran out of memory; if other programs share it, set "
                    f"memory_limit to what they leave ({summarize(error)})"
                ) from error
