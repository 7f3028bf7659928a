"""A load's progress: a bar if standard error is a terminal, and one line in the log."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Self

from rich import progress
from rich.console import Console

from core.units import format_bytes

_log = logging.getLogger("archfit")


class LoadProgress:
    def __init__(self, total: int, is_shown: bool = True) -> None:
        self._total, self._done, self._began = total, 0, 0.0
        console = Console(stderr=True)
        self._bar = progress.Progress(
            "{task.description}",
            progress.BarColumn(),
            "{task.fields[figures]}",
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (is_shown and console.is_terminal),
        )
        self._task = self._bar.add_task("tuning", total=total, figures="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    @contextlib.contextmanager
    def counting(self, nbytes: int) -> Iterator[None]:
        """The clock starts with the first bytes, so that tuning does not lower the rate."""
        if not self._began:
            self._began = time.perf_counter()
            self._bar.update(self._task, description="loading")
        yield
        self._done += nbytes
        seconds = time.perf_counter() - self._began
        total, rate = format_bytes(self._total), f"{format_bytes(self._done / seconds)}/s"
        figures = f"{format_bytes(self._done)} of {total}, {rate}"
        self._bar.update(self._task, completed=self._done, figures=figures)
        if self._done == self._total:
            self._bar.update(self._task, description="compiling kernels")
            _log.info("loaded %s in %.2f s, at %s", total, seconds, rate)
