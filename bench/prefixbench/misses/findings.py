"""From a ledger to its totals, and to what should be changed first."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from prefixbench.chat import Json
from prefixbench.ledger_lines import PARTS, Entry, Excerpt

Excerpts = Mapping[tuple[str, int, int], Excerpt]
FIXES = {
    "volatile_value": "Freeze the value for the conversation, or add it to the newest message and leave it there.",
    "system_changed": "Keep the system prompt as it was, and say what has changed in the newest message.",
    "tools_reordered": "Sort the tools by name, and their schema keys, before sending.",
    "tools_changed": "Send the same tools with every request of a conversation, summary requests included.",
    "history_dropped": "Drop old messages rarely and in large steps, and hold the cut still in between.",
    "history_edited": "Shorten a message once, when it arrives, and never touch it again.",
    "compaction": "This miss is the price of compacting: compact rarely, and prefill the new prompt during a pause.",
    "reasoning_dropped": "Send the reasoning back, under the key that the server reads.",
    "formatting": "Send earlier messages back byte for byte, without parsing and writing them again.",
    "template": "Use a chat template, and template options, that render a message the same whatever follows it.",
    "rounding": "The server reuses only whole blocks and recomputes the last token: if it matters, use smaller blocks.",
    "evicted": "Give the cache more memory, or run fewer conversations at once on each replica.",
    "slot_overwritten": "Give each conversation a slot of its own and pin it with id_slot, or raise --cache-ram.",
    "routed": "Keep each conversation on one replica and slot, with sticky or cache-aware routing.",
    "no_checkpoint": "Save more checkpoints, or for a sliding-window model on llama.cpp use --swa-full.",
    "in_flight": "Send one request with the shared prefix first, and the others once it has its first token.",
    "caching_off": "Turn prefix caching on.",
    "model_reloaded": "Use the same model and context size for every request, side requests included.",
    "unexplained": "Nothing in the requests explains this: replay them with `prefixbench run`, which sees the server.",
}
BILLING_FIX = "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0, which removes the changing checksum from the system prompt."


def counted(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.kind not in ("side", "probe")]


def totals(entries: Sequence[Entry]) -> Json:
    """Unless every request has a cached count, the server's parts are unknown."""
    fields = ("prompt_tokens", "reusable_tokens", *PARTS, "reply_tokens")
    sums: Json = {name: sum(getattr(entry, name) or 0 for entry in entries) for name in fields}
    if any(entry.cached_tokens is None for entry in entries):
        sums |= dict.fromkeys(("cached_tokens", "rounding_tokens", "lost_tokens", "unexplained_tokens"))
    sent_before = sums["prompt_tokens"] - sums["new_tokens"]
    resent = sums["resent_client_tokens"] + sums["resent_template_tokens"]
    return {"requests": len(entries), **sums, "reuse_pct": 100 - 100 * resent / sent_before if sent_before else None}


def _losses(entry: Entry) -> Iterator[tuple[str, int, str | None]]:
    yield entry.cause, entry.resent_client_tokens + entry.resent_template_tokens, entry.where
    yield "rounding", entry.rounding_tokens, entry.server_where if entry.server_cause == "rounding" else None
    yield entry.server_cause or "", entry.lost_tokens + entry.unexplained_tokens, entry.server_where


def _seconds(entry: Entry, tokens: int) -> float | None:
    """The tokens' share of the request's TTFT."""
    if entry.ttft_s is None:
        return None
    reused = entry.reusable_tokens if entry.cached_tokens is None else entry.cached_tokens
    return entry.ttft_s * tokens / max(tokens, entry.prompt_tokens - reused)


def findings(entries: Iterable[Entry], excerpts: Excerpts) -> list[Json]:
    """One for each arm and cause, with its worst request, ranked by tokens lost."""
    groups: dict[tuple[str, str], list[tuple[int, Entry, str | None]]] = {}
    for entry in entries:
        for cause, tokens, where in _losses(entry):
            if tokens:
                groups.setdefault((entry.arm, cause), []).append((tokens, entry, where))
    found: list[Json] = []
    for (arm, cause), losses in groups.items():
        _, worst, where = max(losses, key=lambda loss: loss[0])
        seconds = [_seconds(entry, tokens) for tokens, entry, _ in losses]
        excerpt = excerpts.get((arm, worst.repeat, worst.number)) if cause == worst.cause else None
        found.append(
            {
                "arm": arm,
                "cause": cause,
                "requests": len(losses),
                "tokens_lost": sum(tokens for tokens, *_ in losses),
                "seconds_lost": None if None in seconds else sum(filter(None, seconds)),
                "conversation": worst.conversation,
                "turn": worst.turn,
                "where": where,
                "before": excerpt and excerpt.before,
                "after": excerpt and excerpt.after,
                "fix": BILLING_FIX if excerpt and "cch=" in excerpt.after else FIXES[cause],
            }
        )
    return sorted(found, key=lambda finding: -finding["tokens_lost"])
