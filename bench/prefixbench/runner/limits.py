"""Refuses generated workloads that would fill the memory, before any of their text is written."""

from collections.abc import Iterable
from typing import NamedTuple

from prefixbench.core.errors import UserError
from prefixbench.workloads import Logged, React, Recall, Tasks, Workload

MAX_TURNS = 10_000  # in one conversation
MAX_CONVERSATION_TOKENS = 20_000_000
MAX_RUN_TOKENS = 250_000_000  # in all workloads and repeats
MAX_BLOCK_TOKENS = 100_000
TURN_FRAME_TOKENS = 100  # what a turn holds beside its result


class Size(NamedTuple):
    conversations: int
    turns: int  # in each conversation
    tokens: int  # in each conversation


def check_sizes(workloads: Iterable[Workload], repeats: int) -> None:
    total_tokens = 0
    for workload in set(workloads):
        if isinstance(workload, Logged) and (workload.block_tokens or 0) > MAX_BLOCK_TOKENS:
            raise UserError(f"In 'workload.block_tokens': the limit is {MAX_BLOCK_TOKENS:,}.")
        if not isinstance(workload, React | Tasks | Recall):
            continue
        size = _size(workload)
        if size.turns > MAX_TURNS or size.tokens > MAX_CONVERSATION_TOKENS:
            raise UserError(
                f"A conversation of {size.turns:,} turns and about {size.tokens:,} tokens is past the limit of "
                f"{MAX_TURNS:,} turns and {MAX_CONVERSATION_TOKENS:,} tokens: make the workload smaller."
            )
        total_tokens += size.conversations * size.tokens * repeats
    if total_tokens > MAX_RUN_TOKENS:
        raise UserError(
            f"The workloads hold about {total_tokens:,} tokens in all repeats, past the limit of {MAX_RUN_TOKENS:,}: "
            "use fewer conversations, turns, tokens or repeats."
        )


def _size(workload: React | Tasks | Recall) -> Size:
    turns = workload.tasks * (workload.calls + 1) if isinstance(workload, Tasks) else workload.turns
    turn_tokens = workload.turn_tokens if isinstance(workload, Recall) else workload.result_tokens
    system_prompts = turns if isinstance(workload, Tasks) and workload.host == "per_request" else 1
    tokens = turns * (turn_tokens + TURN_FRAME_TOKENS) + system_prompts * (workload.system_tokens or 0)
    return Size(workload.conversations, turns, tokens)
