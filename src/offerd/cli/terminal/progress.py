"""A progress bar on stderr. It is drawn only on a terminal, and leaves nothing behind."""

import os
import time
from typing import TYPE_CHECKING, Self

from offerd.cli.terminal.tables import printable

if TYPE_CHECKING:
    from rich.progress import Progress

DELAY_SECONDS = 0.5  # Shorter work shows no bar, and so does not wait for rich to be imported.


class ProgressBar:
    def __init__(self, title: str, total: float, *, delay: float = DELAY_SECONDS) -> None:
        self._title, self._total = title, total
        self._begun, self._delay = time.monotonic(), delay
        self._display: Progress | None = None

    def __enter__(self) -> Self:
        if not self._delay:
            self.update(0)
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def update(self, done: float, detail: str = "") -> None:
        if time.monotonic() < self._begun + self._delay or not _in_foreground():
            return
        if self._display is None:
            self._display = _new_display()
            self._display.add_task(printable(self._title), total=self._total, detail="")
            self._display.tasks[0].start_time = self._begun
        self._display.update(self._display.task_ids[0], completed=done, detail=printable(detail))
        self._display.start()

    def hide(self) -> None:
        """Hide the bar until the next update, so that something else can be written."""
        if self._display and self._display.live.is_started:
            self._display.stop()


def _in_foreground() -> bool:
    """Whether stderr is a terminal that has this process in the foreground. Otherwise a bar would hit the prompt."""
    try:
        return os.tcgetpgrp(2) == os.getpgrp() and os.environ.get("TERM") != "dumb"
    except OSError:
        return False


def _new_display() -> "Progress":
    from rich import progress as parts
    from rich.console import Console

    return parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(bar_width=30),
        parts.MofNCompleteColumn(),
        parts.TimeElapsedColumn(),
        parts.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        refresh_per_second=4,
    )
