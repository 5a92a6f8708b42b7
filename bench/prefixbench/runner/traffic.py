"""When conversations and unrelated requests arrive."""

import asyncio
import itertools
from collections.abc import Sequence
from random import Random

from prefixbench.core.conversations import Conversation
from prefixbench.core.errors import UserError
from prefixbench.core.messages import user
from prefixbench.core.requests import Request
from prefixbench.core.writer import Writer
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.session import Session


def require_times(conversations: Sequence[Conversation]) -> None:
    if untimed := [conversation.id for conversation in conversations if conversation.start_s is None]:
        raise UserError(f"The conversation {untimed[0]} has no recorded time: set load.arrivals to fixed or poisson.")


def arrivals(arm_pass: Pass, conversations: Sequence[Conversation]) -> list[tuple[Conversation, float | None]]:
    """Each conversation with its start time, if it has one. All arms of a repeat get the same times."""
    load = arm_pass.arm.load
    if load.arrivals == "recorded":
        first_s = min(conversation.start_s or 0.0 for conversation in conversations)
        ordered = sorted(conversations, key=lambda conversation: conversation.start_s or 0.0)
        return [(each, ((each.start_s or 0.0) - first_s) / load.speedup) for each in ordered]
    if load.rate_per_s is None:
        return [(conversation, None) for conversation in conversations]
    rng = Random(f"{arm_pass.arm.workload.seed} {arm_pass.repeat} arrivals")
    gaps_s = (rng.expovariate(load.rate_per_s) for _ in conversations)
    return list(zip(conversations, itertools.accumulate(gaps_s, initial=0.0), strict=False))


async def side_traffic(arm_pass: Pass, group: asyncio.TaskGroup) -> None:
    """Starts unrelated requests in `group` until it is cancelled."""
    load, due_s = arm_pass.arm.load, 0.0
    if not load.side_per_s:
        return
    writer = Writer(f"{arm_pass.arm.workload.seed} {arm_pass.repeat} side")
    for number in itertools.count():
        request = Request([user(f"{writer.hex(8)} {writer.prose(load.side_tokens)}")])
        due_s += writer.expovariate(load.side_per_s)
        await asyncio.sleep(due_s - arm_pass.elapsed_s)
        group.create_task(Session(arm_pass, f"side-{number}").exchange(request, "side"))
