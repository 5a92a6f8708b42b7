"""Decides the order in which the arms of one server run.

A machine's speed drifts. Arms that are compared therefore take turns, conversation by conversation, where they can.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

import msgspec

from prefixbench.core.conversations import Conversation
from prefixbench.core.messages import split_system, text_of
from prefixbench.results.lines import Progress
from prefixbench.runner.experiment import Arm
from prefixbench.workloads import Workload

MOST_ROUNDS = 24  # each costs every arm a reset, so more conversations than this share rounds
SHARED_CHARS = 64  # two first messages that begin with this much in common share a prefix that matters
Scripts = Mapping[tuple[Workload, int], Sequence[Conversation]]  # for each workload and repeat


@dataclass(frozen=True)
class Batch:
    """Arms that run the same conversations side by side, in one repeat. One arm alone replays in one round."""

    arms: list[Arm]
    repeat: int
    rounds: list[Sequence[Conversation]]
    first_round: int = 0  # those before it were played before an interruption

    def order(self, round_number: int) -> list[int]:
        """Gives the arms' indexes in this round's order, which is random but follows the seed."""
        indexes = list(range(len(self.arms)))
        if self.repeat or round_number:
            Random(f"{self.arms[0].workload.seed} {self.repeat} {round_number} order").shuffle(indexes)
        return indexes


def batches(
    passes: Sequence[tuple[Arm, int]], scripts: Scripts, progress: Mapping[tuple[str, int], Progress]
) -> list[Batch]:
    """Groups the arms and repeats that are left to run."""
    groups: dict[tuple[object, int, int], list[Arm]] = {}
    independent = {key: _share_only_their_start(conversations) for key, conversations in scripts.items()}
    for arm, repeat in passes:
        is_serial = not arm.load.competing and arm.server.replicas == 1 and not arm.server.router
        takes_turns = is_serial and independent[arm.workload, repeat]
        company = (arm.workload, arm.point.get("case")) if takes_turns else arm.name
        earlier = progress.get((arm.name, repeat))
        groups.setdefault((company, repeat, earlier.checkpoint.rounds_done if earlier else 0), []).append(arm)
    found = []
    for (_, repeat, first_round), arms in groups.items():
        conversations = scripts[arms[0].workload, repeat]
        rounds = min(len(conversations), MOST_ROUNDS) if len(arms) > 1 or first_round else 1
        if conversations[0].task:  # each starts cold
            rounds = len(conversations)
        edges = [number * len(conversations) // rounds for number in range(rounds + 1)]
        found.append(Batch(arms, repeat, [conversations[a:b] for a, b in itertools.pairwise(edges)], first_round))
    return found


def _share_only_their_start(conversations: Sequence[Conversation]) -> bool:
    """Whether the cache can be reset between them, with the shared system prompt and tools put back.

    That holds for generated conversations. It would hide the reuse in a trace, or a log with forks or several agents.
    """
    calls = [conversation.turns[0].recorded for conversation in conversations if conversation.turns]
    openings = [call.request for call in calls if call]
    starts, first_words = set(), set()
    for request in openings:
        system, history = split_system(request.messages)
        starts.add(msgspec.json.encode([system, request.tools]))
        first_words.add(text_of(history[0])[:SHARED_CHARS] if history else "")
    return len(starts) <= 1 and len(first_words) == len(openings)
