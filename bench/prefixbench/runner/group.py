"""The arms that share a server. They need no run folder, so they can run on another machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from prefixbench.config.server import ServerConfig
from prefixbench.core.conversations import Conversation
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.results.lines import Line, Progress
from prefixbench.runner.experiment import Arm
from prefixbench.runner.schedule import Scripts
from prefixbench.workloads.base import CountTokens, Note


class Sink(Protocol):
    def add(self, line: Line) -> None: ...

    def describe_server(self, name: str, description: Json) -> None: ...


@dataclass(frozen=True)
class Group:
    name: str
    config: ServerConfig
    passes: list[tuple[Arm, int]]  # each arm and repeat that is left to run
    scripts: Scripts
    progress: Mapping[tuple[str, int], Progress]  # by arm and repeat, for those that were interrupted

    async def fitted_scripts(self, context: int, count: CountTokens, note: Note) -> Scripts:
        """Gives the conversations as they are replayed in this context."""
        fitted: dict[int, list[Conversation]] = {}  # the repeats of a log share one list
        for (workload, _), conversations in self.scripts.items():
            if id(conversations) not in fitted:
                fitted[id(conversations)] = await workload.fitted(list(conversations), context, count, note)
        for arm, repeat in self.passes:
            if arm.server.context is None:  # else the user has chosen to replay only what fits
                whole = self.scripts[arm.workload, repeat]
                _require_most_turns(whole, fitted[id(whole)], context)
        return {key: fitted[id(conversations)] for key, conversations in self.scripts.items()}


def _require_most_turns(whole: Sequence[Conversation], fitted: Sequence[Conversation], context: int) -> None:
    all_turns, kept_turns = (sum(len(each.turns) for each in conversations) for conversations in (whole, fitted))
    if kept_turns < all_turns / 2:
        raise UserError(
            f"Only {kept_turns:,} of the log's {all_turns:,} turns fit a context of {context:,} tokens: choose a model "
            "and server that hold more, or set server.context to replay only what fits."
        )
