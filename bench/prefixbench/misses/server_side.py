"""Why a server reused less than it could have. A cause is named only with evidence for it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from prefixbench.core.causes import Detail, ServerCause
from prefixbench.core.engine_names import ANY_ENGINE
from prefixbench.core.prefix import PrefixTree, Tokens, common_prefix, hit_tokens
from prefixbench.core.requests import Call
from prefixbench.engines.facts import SAVES_MORE_STATES, facts_of
from prefixbench.results.ledger_lines import FEW_TOKENS, Entry

LEAST_BLOCK_TOKENS = 8
MOST_DISPLACING_CONVERSATIONS = 3  # with more in between, a full cache explains a miss as well as a single slot
MOST_NAMED_BETWEEN = 64
NEAR_END_TOKENS = 600  # every engine saves a state this close to the end of a prompt, or within a block of it


@dataclass(frozen=True)
class Reason:
    cause: ServerCause
    evidence: Literal["observed", "inferred"] | None
    where: str | None
    detail: Detail | None = None
    has_server_fix: bool = True  # a setting of the server would help


@dataclass(frozen=True)
class CacheFacts:
    """What is known of the server's cache."""

    block_tokens: int | None = None
    block_inferred: bool = False
    capacity_tokens: int | None = None  # of one replica
    caching: bool | None = None
    needs_checkpoints: bool = False
    engine: str | None = None
    may_have_windows: bool = True  # sliding-window layers that the server does not keep whole
    saves_more_states: bool = False  # the engine's flag for that is already on


def cache_facts(server: Mapping[str, Any]) -> CacheFacts:
    """Reads the facts from a server's description in run.json."""
    flag = facts_of(server.get("engine")).fixes.whole_window_flag
    return CacheFacts(
        block_tokens=server["block_tokens"],
        capacity_tokens=server["cache_tokens"],
        caching=server["caching"],
        needs_checkpoints=server["needs_checkpoints"],
        engine=server.get("engine"),
        may_have_windows=server.get("has_windows", True) and flag not in (server.get("command") or ()),
        saves_more_states=bool((server.get("details") or {}).get(SAVES_MORE_STATES)),
    )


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
    conversation: str
    is_side: bool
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
        self._last_tokens: Tokens = ""
        self._survived_tokens = 0  # the most traffic that a prefix is seen to have outlasted
        self._has_hit = False  # so the cache is known to be on
        self._misses_without_rival = False  # a prefix was lost whole, with no request in between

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
        self._has_hit |= bool(cached)
        if cached is not None and source >= 0:
            # What a server would have reused if it held nothing but the request just before this one.
            scale = entry.prompt_tokens / len(tokens)
            one_slot_tokens = round(common_prefix(self._last_tokens, tokens) * scale)
            if cached > 2 * one_slot_tokens + FEW_TOKENS:
                self._survived_tokens = max(self._survived_tokens, self._traffic_since(source, call, entry))
            if cached < entry.reusable_tokens:
                expected = max(cached, hit_tokens(entry.reusable_tokens, entry.prompt_tokens, block))
                expected_here = max(cached, hit_tokens(here_tokens, entry.prompt_tokens, block))
                evidence: Literal["observed", "inferred"] = "inferred" if facts.block_inferred else "observed"
                reason = Reason(ServerCause.ROUNDING, evidence, f"blocks of {block}")
                if expected - expected_here > (expected - cached) / 2:
                    where = f"went to replica {reply.replica}, and the prefix was on another"
                    reason = Reason(ServerCause.ROUTED, "observed", where)
                elif expected > cached:
                    holder = source if reply.replica is None or local_source < 0 else local_source
                    reason = self._why(call, entry, holder, distinct_tokens, one_slot_tokens)
                self._charge(entry, reason, expected)
        if entry.truncated:
            where = f"the server counted {entry.prompt_tokens:,} tokens of about {len(tokens):,}"
            entry.server_cause, entry.evidence, entry.server_where = ServerCause.TRUNCATED, "inferred", where
            entry.lost_tokens, entry.unexplained_tokens = entry.lost_tokens + entry.unexplained_tokens, 0
        self._remember(entry, call)
        self._last_tokens = tokens

    def _charge(self, entry: Entry, reason: Reason, expected_tokens: int) -> None:
        entry.server_cause, entry.evidence, entry.server_where = reason.cause, reason.evidence, reason.where
        entry.server_detail = reason.detail
        if reason.has_server_fix:  # the fix names the settings of this engine
            entry.engine = self._facts.engine or ANY_ENGINE
        entry.rounding_tokens = entry.reusable_tokens - expected_tokens
        shortfall = expected_tokens - (entry.cached_tokens or 0)
        if reason.evidence:
            entry.lost_tokens = shortfall
        else:
            entry.unexplained_tokens = shortfall

    def _traffic_since(self, source: int, call: Call, entry: Entry) -> int:
        """Counts the tokens of the requests between the source and this one."""
        own_tokens = entry.prompt_tokens + (call.reply.output_tokens or 0)
        return self._traffic_tokens[call.reply.replica] - self._served[source].traffic_tokens - own_tokens

    def _why(self, call: Call, entry: Entry, source: int, distinct_tokens: int, one_slot_tokens: int) -> Reason:
        facts, slot, holder = self._facts, call.reply.slot, self._served[source]
        if facts.caching is False:
            return Reason(ServerCause.CACHING_OFF, "observed", "off for the server")
        if call.request.cache == "bypass":
            return Reason(ServerCause.CACHING_OFF, "observed", "off for the request", Detail.REQUEST_BYPASSES_CACHE)
        if self._loads > holder.loads:
            where = f"the model or its context size changed after {holder.name}"
            return Reason(ServerCause.MODEL_RELOADED, "inferred", where)
        if call.sent_s is not None and call.sent_s < (holder.prefilled_s or -math.inf):
            return Reason(ServerCause.IN_FLIGHT, "inferred", f"sent before {holder.name} was prefilled")
        if facts.needs_checkpoints and slot is not None and self._served[-1].slot == slot:
            cached_tokens = entry.cached_tokens or 0
            # The slot still held most of what was lost, so whatever took it is not the cause.
            if one_slot_tokens - cached_tokens > (entry.reusable_tokens - cached_tokens) / 2:
                return self._no_checkpoint(entry, self._served[-1], min(one_slot_tokens, entry.reusable_tokens))
        if slot is not None and holder.overwritten_by:
            where = f"slot {holder.slot} was taken by {holder.overwritten_by.name}"
            return Reason(ServerCause.SLOT_OVERWRITTEN, "observed", where)
        if slot is not None and holder.slot not in (None, slot):
            where = f"went to slot {slot}, and the prefix was in slot {holder.slot}"
            return Reason(ServerCause.ROUTED, "observed", where)
        between_tokens = self._traffic_since(source, call, entry)
        ran = f"{between_tokens:,} tokens ran since {holder.name}"
        # Only a cache that has been filled, and that has seen enough since, can have evicted it.
        room = (facts.capacity_tokens or math.inf) - (facts.block_tokens or 1)
        since_tokens = self._traffic_tokens[call.reply.replica] - holder.traffic_tokens
        if slot is None and min(distinct_tokens + self._output_tokens, since_tokens + holder.prompt_tokens) > room:
            return Reason(ServerCause.EVICTED, "inferred", f"{ran}, and the cache holds {facts.capacity_tokens:,}")
        between = self._served[source + 1 : source + 1 + MOST_NAMED_BETWEEN]
        nothing_known = slot is None and facts.capacity_tokens is None
        if between and nothing_known and (displaced := self._displaced(entry, between, one_slot_tokens)):
            return displaced
        if facts.needs_checkpoints:
            if between and slot is None and self._lost_final_state(entry, holder):
                return Reason(ServerCause.EVICTED, "inferred", f"{ran}, and the state at its end was gone")
            return self._no_checkpoint(entry, holder, entry.reusable_tokens)
        lost_most = (entry.cached_tokens or 0) < entry.reusable_tokens / 2
        if nothing_known and lost_most and 0 < self._survived_tokens < between_tokens:
            where = f"{ran}, and no prefix before it outlasted more than {self._survived_tokens:,}"
            return Reason(ServerCause.EVICTED, "inferred", where)
        self._misses_without_rival |= not between and not entry.cached_tokens and entry.reusable_tokens > FEW_TOKENS
        return Reason(ServerCause.UNEXPLAINED, None, f"{between[0].name} ran in between; {ran}" if between else None)

    def _displaced(self, entry: Entry, between: list[_Served], one_slot_tokens: int) -> Reason | None:
        """Infers a single slot, from a count that is what the request just before this one left behind."""
        if not self._has_hit or not facts_of(self._facts.engine).holds_few_prompts:
            return None
        if self._survived_tokens or self._misses_without_rival:
            return None
        rivals = {each.conversation for each in between if not each.is_side}
        if len(rivals) > MOST_DISPLACING_CONVERSATIONS or entry.reusable_tokens - one_slot_tokens <= FEW_TOKENS:
            return None
        if abs((entry.cached_tokens or 0) - one_slot_tokens) > FEW_TOKENS + one_slot_tokens / 10:
            return None
        where = f"{between[-1].name} ran in between, and the server reused only what that request shares with this one"
        detail = Detail.SIDE_REQUEST if between[-1].is_side else None
        return Reason(ServerCause.SLOT_OVERWRITTEN, "inferred", where, detail)

    def _lost_final_state(self, entry: Entry, holder: _Served) -> bool:
        """Tells whether the prompt extends all of an earlier one, yet its hit ends far before that one's last state."""
        near_tokens = max(NEAR_END_TOKENS, self._facts.block_tokens or 1)
        extends = entry.reusable_tokens >= holder.prompt_tokens
        return extends and holder.prompt_tokens - (entry.cached_tokens or 0) > near_tokens

    def _no_checkpoint(self, entry: Entry, holder: _Served, shared_tokens: int) -> Reason:
        facts, state = self._facts, "no saved state lay before that point"
        if entry.cached_tokens:
            state = f"the last saved state before that point lay at token {entry.cached_tokens:,}"
        where = f"the prompt shares {shared_tokens:,} tokens with {holder.name}, but {state}"
        is_unknown = facts_of(facts.engine).name == ANY_ENGINE
        if facts.may_have_windows and (is_unknown or facts_of(facts.engine).fixes.whole_window_flag):
            return Reason(ServerCause.NO_CHECKPOINT, "inferred", where, Detail.WINDOW_MAY_BE_KEPT)
        return Reason(ServerCause.NO_CHECKPOINT, "inferred", where, has_server_fix=not facts.saves_more_states)

    def _remember(self, entry: Entry, call: Call) -> None:
        reply = call.reply
        served = _Served(
            f"{entry.conversation} turn {entry.turn}" + ("" if entry.kind == "turn" else f" ({entry.kind})"),
            entry.conversation,
            entry.kind != "turn",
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
