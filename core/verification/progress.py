"""Showing the progress of verification or tuning."""

from typing import Self

from core.device import Device


class Progress:
    """A bar on a terminal or in a notebook, and elsewhere a line for each backend."""

    def __init__(self, total: int, device: Device) -> None:
        from rich import progress  # late, as most selections verify nothing
        from rich.console import Console

        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task, self._device = self._bar.add_task("", total=total), device
        self._announced: set[str] = set()

    def show(self, backend: str, step: str, doing: str = "verifying") -> None:
        title = f"{doing} {backend} on {self._device}"
        if self._bar.disable and title not in self._announced:
            self._announced.add(title)
            self._bar.console.out(title, highlight=False)
        self._bar.update(self._task, description=f"{title}: {step}")

    def advance(self) -> None:
        self._bar.advance(self._task)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
