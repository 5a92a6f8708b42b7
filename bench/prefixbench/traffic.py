"""When conversations and unrelated requests arrive."""

import asyncio
import itertools
from collections.abc import Sequence
from random import Random

from prefixbench.chat import Conversation, Request, user
from prefixbench.errors import UserError
from prefixbench.session import Session
from prefixbench.text import Writer
from prefixbench.trial import Trial


def require_times(conversations: Sequence[Conversation]) -> None:
    if untimed := [conversation.id for conversation in conversations if conversation.start_s is None]:
        raise UserError(f"The conversation {untimed[0]} has no recorded time: set load.arrivals to fixed or poisson.")


def arrivals(trial: Trial, conversations: Sequence[Conversation]) -> list[tuple[Conversation, float | None]]:
    """Each conversation with its start time, if it has one. All arms of a repeat get the same times."""
    load = trial.arm.load
    if load.arrivals == "recorded":
        first_s = min(conversation.start_s or 0.0 for conversation in conversations)
        ordered = sorted(conversations, key=lambda conversation: conversation.start_s or 0.0)
        return [(each, ((each.start_s or 0.0) - first_s) / load.speedup) for each in ordered]
    if load.rate_per_s is None:
        return [(conversation, None) for conversation in conversations]
    rng = Random(f"{trial.arm.workload.seed} {trial.repeat} arrivals")
    gaps_s = (rng.expovariate(load.rate_per_s) for _ in conversations)
    return list(zip(conversations, itertools.accumulate(gaps_s, initial=0.0), strict=False))


async def side_traffic(trial: Trial, group: asyncio.TaskGroup) -> None:
    """Starts unrelated requests in `group` until it is cancelled."""
    load, due_s = trial.arm.load, 0.0
    writer = Writer(f"{trial.arm.workload.seed} {trial.repeat} side")
    for number in itertools.count() if load.side_per_s else ():
        request = Request([user(f"{writer.hex(8)} {writer.prose(load.side_tokens)}")])
        due_s += writer.expovariate(load.side_per_s)
        await asyncio.sleep(due_s - trial.elapsed_s)
        group.create_task(Session(trial, f"side-{number}").exchange(request, "side"))
