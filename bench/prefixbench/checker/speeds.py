"""Measures prefill at several depths, and decode, on one conversation that grows in equal steps."""

from prefixbench.checker.prober import Prober, Sent
from prefixbench.checker.result import Evidence, ServerCheck, Speed
from prefixbench.checker.server_cases import REPLY_TOKENS

STEPS = 4
LEAST_STEP_TOKENS = 100
MOST_STEP_TOKENS = 4000
TIME_SHARE = 0.15  # of the time that is left, at the speed of a short prompt


async def measure_speeds(prober: Prober, result: ServerCheck, reuses: bool | None) -> None:
    """`reuses` says whether a next turn finds its conversation cached. Unless that is known, one step is timed."""
    computed_steps = STEPS if reuses else STEPS * (STEPS + 1) // 2
    affordable_tokens = prober.affordable_tokens(TIME_SHARE * prober.left_s) // computed_steps
    tokens = min(max(affordable_tokens, LEAST_STEP_TOKENS), MOST_STEP_TOKENS, prober.context_tokens // (STEPS + 2))
    request, earlier_tokens = prober.probes.opening(prober.text_tokens(tokens)), 0
    decodes: list[Sent] = []
    for step in range(1 if reuses is None else STEPS):
        sent = await prober.send(request.generating(REPLY_TOKENS if step in (0, STEPS - 1) else 1))
        cached_tokens = earlier_tokens if reuses else 0
        if result.evidence is Evidence.COUNTS and sent.reply.cached_tokens is not None:
            cached_tokens = sent.reply.cached_tokens
        if sent.reply.ttft_s is not None:
            result.timings.append(sent.timing(cached_tokens))
            if reuses or not step:
                result.prefill.append(Speed(cached_tokens, (sent.prompt_tokens - cached_tokens) / sent.ttft_s))
            if (sent.reply.output_tokens or 0) > REPLY_TOKENS // 2:
                decodes.append(sent)
                result.decode_tokens_per_s = _decode_tokens_per_s(decodes)
        earlier_tokens = sent.prompt_tokens
        request = prober.probes.next_turn(request, tokens=prober.text_tokens(tokens))


def _decode_tokens_per_s(decodes: list[Sent]) -> float | None:
    seconds = sum((sent.reply.total_s or 0) - sent.ttft_s for sent in decodes)
    tokens = sum((sent.reply.output_tokens or 0) - 1 for sent in decodes)
    return tokens / seconds if seconds > 0 else None
