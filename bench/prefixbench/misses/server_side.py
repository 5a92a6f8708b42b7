"""Why a server reused less than it could have. A cause is named only with evidence for it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from prefixbench.chat import Call
from prefixbench.ledger_lines import Entry
from prefixbench.prefix import PrefixTree, Tokens, hit_tokens

Finding = tuple[str, Literal["observed", "inferred"] | None, str | None]  # cause, evidence, where
LEAST_BLOCK_TOKENS = 8


@dataclass(frozen=True)
class CacheFacts:
    """What is known of the server's cache."""

    block_tokens: int | None = None
    block_inferred: bool = False
    capacity_tokens: int | None = None  # of one replica
    caching: bool | None = None
    needs_checkpoints: bool = False


def inferred_block_tokens(calls: Sequence[Call]) -> int | None:
    """From several counts with one divisor, or from repeats of different lengths that got the same count."""
    counts = {call.reply.cached_tokens for call in calls if call.reply.cached_tokens}
    repeats = [
        b.reply for a, b in pairwise(calls) if b.reply.cached_tokens and a.request.messages == b.request.messages
    ]
    divisor = math.gcd(*counts)
    enough = len(counts) >= 3 or len({reply.prompt_tokens for reply in repeats}) >= 2
    return divisor if enough and divisor >= LEAST_BLOCK_TOKENS else None


@dataclass(slots=True)
class _Served:
    name: str
    slot: int | None
    prefilled_s: float | None
    prompt_tokens: int
    traffic_tokens: int  # all that its replica had been sent up to and with it
    loads: int  # how often the model had changed by then
    overwritten_by: "_Served | None" = None


class ServerSide:
    """Follows the requests in the order of sending."""

    def __init__(self, facts: CacheFacts) -> None:
        self._facts = facts
        self._served: list[_Served] = []
        self._on_slot: dict[tuple[int | None, int], _Served] = {}
        self._trees: defaultdict[int, PrefixTree] = defaultdict(PrefixTree)
        self._traffic_tokens: defaultdict[int | None, int] = defaultdict(int)
        self._model, self._loads, self._output_tokens = "", 0, 0

    def prompt_tokens_of(self, number: int) -> int:
        return self._served[number].prompt_tokens

    def account(self, entry: Entry, call: Call, tokens: Tokens, source: int, distinct_tokens: int) -> None:
        """Fills in the server's part. `source` is the last request that had the whole reusable prefix."""
        reply, facts = call.reply, self._facts
        block, here_tokens = facts.block_tokens or 1, entry.reusable_tokens
        if reply.replica is not None:
            shared, local_source = self._trees[reply.replica].add(tokens, len(self._served))
            here_tokens = min(here_tokens, round(shared * entry.prompt_tokens / len(tokens)))
        self._loads += bool(self._model and call.model and call.model != self._model)
        self._model = call.model or self._model
        self._traffic_tokens[reply.replica] += entry.prompt_tokens + (reply.output_tokens or 0)
        self._output_tokens += reply.output_tokens or 0
        cached = entry.cached_tokens
        if cached is not None and cached < entry.reusable_tokens:
            expected = max(cached, hit_tokens(entry.reusable_tokens, entry.prompt_tokens, block))
            entry.rounding_tokens = entry.reusable_tokens - expected
            finding: Finding = "rounding", "inferred" if facts.block_inferred else "observed", f"blocks of {block}"
            if expected - max(cached, hit_tokens(here_tokens, entry.prompt_tokens, block)) > (expected - cached) / 2:
                finding = "routed", "observed", f"went to replica {reply.replica}, and the prefix was on another"
            elif expected > cached:
                holder = source if reply.replica is None or local_source < 0 else local_source
                finding = self._why(call, entry, holder, distinct_tokens)
            entry.server_cause, entry.evidence, entry.server_where = finding
            entry.lost_tokens = expected - cached if entry.evidence else 0
            entry.unexplained_tokens = expected - cached - entry.lost_tokens
        self._remember(entry, call)

    def _why(self, call: Call, entry: Entry, source: int, distinct_tokens: int) -> Finding:
        facts, slot, holder = self._facts, call.reply.slot, self._served[source]
        since_tokens = self._traffic_tokens[call.reply.replica] - holder.traffic_tokens
        if facts.caching is False or call.request.cache == "bypass":
            return "caching_off", "observed", "off for the server" if facts.caching is False else "off for the request"
        if self._loads > holder.loads:
            return "model_reloaded", "inferred", f"the model or its context size changed after {holder.name}"
        if call.sent_s is not None and call.sent_s < (holder.prefilled_s or -math.inf):
            return "in_flight", "inferred", f"sent before {holder.name} was prefilled"
        if slot is not None and holder.overwritten_by:
            return "slot_overwritten", "observed", f"slot {holder.slot} was taken by {holder.overwritten_by.name}"
        if slot is not None and holder.slot not in (None, slot):
            return "routed", "observed", f"went to slot {slot}, and the prefix was in slot {holder.slot}"
        # Only a cache that has been filled, and that has seen enough since, can have evicted it.
        room = (facts.capacity_tokens or math.inf) - (facts.block_tokens or 1)
        if slot is None and min(distinct_tokens + self._output_tokens, since_tokens + holder.prompt_tokens) > room:
            between = f"{since_tokens - entry.prompt_tokens:,} tokens ran since {holder.name}"
            return "evicted", "inferred", f"{between}, and the cache holds {facts.capacity_tokens:,}"
        if facts.needs_checkpoints:
            return "no_checkpoint", "inferred", "the model's layers roll back only to a saved state"
        others = self._served[source + 1 : source + 2]
        return "unexplained", None, f"{others[0].name} ran in between" if others else None

    def _remember(self, entry: Entry, call: Call) -> None:
        reply = call.reply
        served = _Served(
            f"{entry.conversation} turn {entry.turn}" + ("" if entry.kind == "turn" else f" ({entry.kind})"),
            reply.slot,
            None if call.sent_s is None or reply.ttft_s is None else call.sent_s + reply.ttft_s,
            entry.prompt_tokens,
            self._traffic_tokens[reply.replica],
            self._loads,
        )
        self._served.append(served)
        if reply.slot is not None:
            if earlier := self._on_slot.get((reply.replica, reply.slot)):
                earlier.overwritten_by = served
            self._on_slot[reply.replica, reply.slot] = served
