"""A progress bar with a time estimate. Without a terminal, one line for each round."""

import time
from collections.abc import Mapping, Sequence
from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from prefixbench.core.console import say, stderr
from prefixbench.runner.schedule import Batch


class Bar:
    def __init__(self, schedule: Sequence[Batch], turn_tokens: Mapping[str, float], shown: bool = True) -> None:
        """`turn_tokens` is the work that an arm's turn takes, roughly."""
        self._drawn = shown and stderr.is_terminal
        self._turn_tokens = turn_tokens
        self._rounds = sum(len(batch.rounds) - batch.first_round for batch in schedule)
        self._total_work = 0.0
        for batch in schedule:
            left = batch.rounds[batch.first_round :]
            turns = sum(len(conversation.turns) or 1 for conversations in left for conversation in conversations)
            self._total_work += turns * sum(turn_tokens[arm.name] for arm in batch.arms)
        self._done_work, self._begun, self._arm = 0.0, 0, ""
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
        self._task = self._progress.add_task("", total=self._total_work, left="")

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

    def begin_round(self, batch: Batch, round_number: int) -> None:
        self._begun += 1
        if self._drawn:
            return
        title = batch.arms[0].name
        if len(batch.arms) > 1:
            title += f" and {len(batch.arms) - 1} more, round {round_number + 1} of {len(batch.rounds)}"
        say(f"[{self._begun}/{self._rounds}] {title}  {self._left()}".rstrip())

    def begin_arm(self, arm: str) -> None:
        self._arm = arm
        self._progress.update(self._task, description=f"[{self._begun}/{self._rounds}] {arm}", refresh=True)

    def count_turn(self) -> None:
        self._done_work += self._turn_tokens[self._arm]
        if self._drawn and time.monotonic() - self._drawn_at > 0.5:
            self._drawn_at = time.monotonic()
            self._progress.update(self._task, completed=self._done_work, left=self._left(), refresh=True)
