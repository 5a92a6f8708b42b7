"""From a ledger to its totals, and to what should be changed first."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

from prefixbench.core.causes import Cause, ServerCause
from prefixbench.core.messages import Json
from prefixbench.misses.fixes import client_fix, server_fix
from prefixbench.misses.log_counts import CHANCE_TOKENS
from prefixbench.results.ledger_lines import FEW_TOKENS, PARTS, Entry, Excerpt

Excerpts = Mapping[tuple[str, int, int], Excerpt]
REPAIR_COMMAND = "prefixbench proxy --url URL --strategy repair"


class Finding(TypedDict):
    """All that one cause cost one arm. The place and the texts are those of the worst request."""

    arm: str
    cause: Cause | ServerCause
    requests: int
    tokens_lost: int
    seconds_lost: float | None
    conversation: str
    turn: int
    where: str | None
    before: str | None
    after: str | None
    fix: str
    repair_saves_tokens: int | None  # of `tokens_lost`; None where `repair` was not tried


@dataclass(frozen=True, slots=True)
class _Loss:
    entry: Entry
    cause: Cause | ServerCause
    tokens: int
    where: str | None


def counted(entries: Iterable[Entry]) -> list[Entry]:
    """Leaves out a run's background traffic and fact questions."""
    return [entry for entry in entries if entry.kind not in ("side", "probe")]


def totals(entries: Sequence[Entry]) -> Json:
    """Unless every request has a cached count, the server's parts are unknown."""
    fields = ("prompt_tokens", "reusable_tokens", *PARTS, "reply_tokens")
    sums: Json = {name: sum(getattr(entry, name) or 0 for entry in entries) for name in fields}
    if any(entry.cached_tokens is None for entry in entries):
        sums |= dict.fromkeys(("cached_tokens", "rounding_tokens", "lost_tokens", "unexplained_tokens"))
    sent_before = sums["prompt_tokens"] - sums["new_tokens"]
    resent = sums["resent_client_tokens"] + sums["resent_template_tokens"]
    reuse_pct = 100 - 100 * resent / sent_before if sent_before and any(map(_repeats_something, entries)) else None
    return {"requests": len(entries), **sums, "reuse_pct": reuse_pct}


def _repeats_something(entry: Entry) -> bool:
    """A template's preamble, or what a warm cache held before the log began, does not count."""
    return entry.cause is not Cause.FIRST_REQUEST or entry.reusable_tokens > CHANCE_TOKENS


def _losses(entry: Entry) -> Iterator[_Loss]:
    if resent := entry.resent_client_tokens + entry.resent_template_tokens:
        yield _Loss(entry, entry.cause, resent, entry.where)
    if entry.rounding_tokens:
        where = entry.server_where if entry.server_cause is ServerCause.ROUNDING else None
        yield _Loss(entry, ServerCause.ROUNDING, entry.rounding_tokens, where)
    lost = entry.lost_tokens + entry.unexplained_tokens + entry.cut_tokens
    if lost and entry.server_cause:
        yield _Loss(entry, entry.server_cause, lost, entry.server_where)


def _seconds(entry: Entry, tokens: int) -> float | None:
    """The tokens' share of the request's TTFT."""
    if entry.ttft_s is None or entry.truncated:
        return None
    reused = entry.reusable_tokens if entry.cached_tokens is None else entry.cached_tokens
    return entry.ttft_s * tokens / max(tokens, entry.prompt_tokens - reused)


def findings(
    entries: Iterable[Entry], excerpts: Excerpts, repair_savings: Mapping[Cause, int] | None = None
) -> list[Finding]:
    """Returns one for each arm and each cause that costs some request more than a few tokens, the costliest first."""
    groups: dict[tuple[str, str], list[_Loss]] = {}
    for entry in entries:
        for loss in _losses(entry):
            if loss.tokens > FEW_TOKENS or loss.cause is ServerCause.ROUNDING:
                groups.setdefault((entry.arm, loss.cause), []).append(loss)
    found = [_finding(own, excerpts) for own in groups.values() if any(loss.tokens > FEW_TOKENS for loss in own)]
    if repair_savings is not None:
        found = [_with_saving(finding, repair_savings) for finding in found]
    return sorted(found, key=lambda finding: -finding["tokens_lost"])


def _with_saving(finding: Finding, repair_savings: Mapping[Cause, int]) -> Finding:
    cause, lost = finding["cause"], finding["tokens_lost"]
    if not isinstance(cause, Cause) or cause is Cause.TEMPLATE:
        return {**finding, "repair_saves_tokens": 0}
    saved = max(0, min(lost, repair_savings.get(cause, 0)))
    if saved > FEW_TOKENS:
        sentence = f"With no change to the agent, repair would save {saved:,} of these tokens: {REPAIR_COMMAND}"
    else:
        sentence = "The strategy repair would not help here."
    return {**finding, "repair_saves_tokens": saved, "fix": f"{finding['fix']} {sentence}"}


def _finding(losses: list[_Loss], excerpts: Excerpts) -> Finding:
    worst = max(losses, key=lambda loss: loss.tokens)
    entry = worst.entry
    seconds = [_seconds(loss.entry, loss.tokens) for loss in losses]
    excerpt = excerpts.get((entry.arm, entry.repeat, entry.number)) if isinstance(worst.cause, Cause) else None
    return Finding(
        arm=entry.arm,
        cause=worst.cause,
        requests=len(losses),
        tokens_lost=sum(loss.tokens for loss in losses),
        seconds_lost=None if None in seconds else sum(filter(None, seconds)),
        conversation=entry.conversation,
        turn=entry.turn,
        where=worst.where,
        before=excerpt.before if excerpt else None,
        after=excerpt.after if excerpt else None,
        fix=client_fix(entry) if isinstance(worst.cause, Cause) else server_fix(worst.cause, entry),
        repair_saves_tokens=None,
    )
