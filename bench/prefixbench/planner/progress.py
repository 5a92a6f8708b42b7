"""A progress bar for the search. Without a terminal, one line for each thing that is tried."""

from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from prefixbench.core.console import say, stderr


class Bar:
    def __init__(self) -> None:
        self._progress = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=stderr,
            transient=True,
            disable=not stderr.is_terminal,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=1)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if stderr.is_terminal:
            self._progress.stop()

    def show(self, doing: str, done_share: float) -> None:
        self._progress.update(self._task, description=doing, completed=done_share)
        if not stderr.is_terminal:
            say(f"[{done_share:4.0%}] {doing}")
