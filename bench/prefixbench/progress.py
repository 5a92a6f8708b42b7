"""A progress bar with a time estimate. Without a terminal, one line for each arm."""

import time
from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from prefixbench.console import say, stderr


class Bar:
    def __init__(self, total_work: float, passes: int, shown: bool = True) -> None:
        self._drawn = shown and stderr.is_terminal
        self._total_work, self._passes = total_work, passes
        self._done_work, self._begun = 0.0, 0
        self._started_at = time.monotonic()
        self._drawn_at = 0.0
        # Drawn between turns: a drawing thread would disturb the timing.
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
            console=stderr,
            auto_refresh=False,
            transient=True,
            disable=not self._drawn,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=total_work, left="")

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._progress.stop()

    def _left(self) -> str:
        if not self._done_work:
            return ""
        left_s = (time.monotonic() - self._started_at) * max(0, self._total_work / self._done_work - 1)
        return f"about {left_s / 60:.0f} min left" if left_s > 100 else f"about {left_s:.0f} s left"

    def begin(self, arm: str) -> None:
        self._begun += 1
        title = f"[{self._begun}/{self._passes}] {arm}"
        self._progress.update(self._task, description=title, refresh=True)
        if not self._drawn:
            say(f"{title}  {self._left()}".rstrip())

    def advance(self, work: float) -> None:
        self._done_work += work
        if self._drawn and time.monotonic() - self._drawn_at > 0.5:
            self._drawn_at = time.monotonic()
            self._progress.update(self._task, completed=self._done_work, left=self._left(), refresh=True)
