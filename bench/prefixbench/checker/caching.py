"""Answers the first question: does the server reuse a prompt at all?"""

from dataclasses import dataclass

from prefixbench.checker.prober import Prober, Sent
from prefixbench.checker.result import Evidence
from prefixbench.checker.timing import DEPTH_FACTOR, LEAST_PAIRS, MISS_SHARE, Scale, caching_by_time
from prefixbench.servers.probes import LARGE_BLOCK_PROBE_TOKENS, is_hit

MOST_PAIRS = 6


@dataclass(frozen=True)
class Pair:
    cold: Sent  # a new conversation
    warm: Sent  # its next turn


@dataclass(frozen=True)
class Caching:
    works: bool | None
    evidence: Evidence
    reason: str
    pairs: list[Pair]

    def scale(self, prober: Prober) -> Scale:
        """Gives what turns a time into tokens, from the cold controls and the quickest hit."""
        quickest = min(self.pairs, key=lambda pair: pair.warm.ttft_s)
        new_tokens = quickest.warm.prompt_tokens - (quickest.warm.reply.cached_tokens or quickest.cold.prompt_tokens)
        floor_s = max(0, quickest.warm.ttft_s - DEPTH_FACTOR * new_tokens * prober.token_s)
        return Scale(min(floor_s, 2 * prober.floor_s), prober.token_s)


async def find_caching(prober: Prober, tokens: int) -> Caching:
    """A count of zero is checked against the clock too, since some gateways report zero whatever happened."""
    pairs: list[Pair] = []
    by_time = None
    while len(pairs) < MOST_PAIRS and by_time is None and (not pairs or _has_time(prober, pairs[-1])):
        # The prompt that measured the server's speed serves as the first control, if it is about as long.
        cold = prober.cold[-1]
        if pairs or not 0.8 * tokens < cold.prompt_tokens < 1.4 * tokens:
            cold = await prober.open(tokens)
        pairs.append(await _pair(prober, cold))
        if is_hit(pairs[-1].cold.reply, pairs[-1].warm.reply):
            return _counted_hit(prober, pairs)
        if len(pairs) == 1 and not _has_counts(pairs) and prober.timeable_tokens() > 1.5 * tokens:
            return await find_caching(prober, prober.timeable_tokens())
        if len(pairs) % 2:
            await prober.time_floor()
        cold_s, warm_s = [pair.cold.ttft_s for pair in pairs], [pair.warm.ttft_s for pair in pairs]
        by_time = caching_by_time(cold_s, warm_s, [sent.ttft_s for sent in prober.tiny])
        if len(pairs) >= LEAST_PAIRS and _has_counts(pairs):
            break
    if by_time or not _has_counts(pairs):
        found = Caching(by_time, Evidence.TIMING, _times(pairs, by_time), pairs)
    else:
        reason = f"The server reused none of the {pairs[-1].cold.prompt_tokens:,} tokens that it had just computed."
        found = Caching(False, Evidence.COUNTS, reason, pairs)
    return await _beyond_one_block(prober, found) if found.works is False else found


async def _pair(prober: Prober, cold: Sent) -> Pair:
    return Pair(cold, await prober.send(prober.probes.next_turn(cold.request)))


def _has_time(prober: Prober, last: Pair) -> bool:
    return prober.left_s > 1.5 * (last.cold.ttft_s + last.warm.ttft_s + prober.floor_s)


def _has_counts(pairs: list[Pair]) -> bool:
    return all(pair.warm.reply.cached_tokens is not None for pair in pairs)


def _counted_hit(prober: Prober, pairs: list[Pair]) -> Caching:
    cold, warm = pairs[-1].cold, pairs[-1].warm
    prober.server.omits_zero = cold.reply.cached_tokens is None
    reason = f"The server reused {warm.reply.cached_tokens:,} tokens of a prompt of {cold.prompt_tokens:,}."
    return Caching(True, Evidence.COUNTS, reason, pairs)


def _times(pairs: list[Pair], works: bool | None) -> str:
    def span(times_s: list[float]) -> str:
        return f"{1000 * min(times_s):,.0f} to {1000 * max(times_s):,.0f} ms"

    cold, warm = span([pair.cold.ttft_s for pair in pairs]), span([pair.warm.ttft_s for pair in pairs])
    times = f"New prompts of about {pairs[0].cold.prompt_tokens:,} tokens took {cold}, and their next turns {warm}."
    if works is not None:
        return times
    if len(pairs) < LEAST_PAIRS:
        return f"{times} There was no time for enough tries: raise --seconds."
    return f"{times} Noise hides the answer: try again when the server is idle."


async def _beyond_one_block(prober: Prober, off: Caching) -> Caching:
    """A prompt within one block is never reused, so "off" needs a prompt that is known to be longer."""
    resolved, sent_tokens = prober.server.resolved, off.pairs[-1].cold.prompt_tokens
    needed_tokens = 2 * resolved.block_tokens if resolved.block_tokens else LARGE_BLOCK_PROBE_TOKENS
    if resolved.caching is False or sent_tokens >= 0.9 * needed_tokens:
        return off
    doubt = f"Prompts of {sent_tokens:,} tokens were not reused, but the server's blocks may be larger than that."
    if needed_tokens > 0.8 * prober.context_tokens or 2.5 * needed_tokens > prober.affordable_tokens(prober.left_s):
        return Caching(None, off.evidence, f"{doubt} Longer ones did not fit: raise --seconds.", off.pairs)
    pair = await _pair(prober, await prober.open(needed_tokens))
    if is_hit(pair.cold.reply, pair.warm.reply):
        return _counted_hit(prober, [pair])
    if off.evidence is Evidence.TIMING and pair.warm.ttft_s < MISS_SHARE * pair.cold.ttft_s:
        return Caching(None, off.evidence, f"{doubt} A longer one seemed to be: raise --seconds.", off.pairs)
    return off
