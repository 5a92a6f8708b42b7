"""Decides what a case on a server lost, whether the template or the server lost it, and what mends that."""

import math
from dataclasses import dataclass, replace

from prefixbench.caches.base import round_down
from prefixbench.checker.cures import NO_CURE, cure_words, find_cure
from prefixbench.checker.result import SLIGHT_TOKENS, Case, Evidence, Name, Outcome, outcome_of
from prefixbench.checker.server_cases import Step
from prefixbench.checker.template import LATE_SYSTEM_FIX
from prefixbench.checker.timing import Scale
from prefixbench.core.prefix import common_prefix
from prefixbench.models.shape import Kind
from prefixbench.servers.server import Server

OTHER_APIS = (Name.MESSAGES_API, Name.RESPONSES_API)
LEAST_TIMED_LOSSES = 2  # one slow request may be noise
_WORST_FIRST = [Outcome.LOST, Outcome.UNSURE, Outcome.KEPT]


def block_tokens_of(cached_counts: list[int], stated_tokens: int | None) -> int | None:
    """Gives the block size that the server states, or else the largest that all its counts fit."""
    counts = {count for count in cached_counts if count}
    if (stated_tokens or 1) > 1 or len(counts) < 2:
        return stated_tokens
    found = math.gcd(*counts)
    return stated_tokens if stated_tokens and len(counts) < 4 else found


@dataclass(frozen=True)
class Judge:
    server: Server
    evidence: Evidence
    scale: Scale | None  # None where a cold prompt is too quick to tell from a cached one
    block_tokens: int

    def is_timed(self, name: Name, steps: list[Step]) -> bool:
        return self.evidence is Evidence.TIMING or (name in OTHER_APIS and steps[-1].sent.reply.cached_tokens is None)

    def verdict(self, name: Name, tries: list[list[Step]]) -> Case:
        if not self.is_timed(name, tries[0]):
            return _worst([self._by_count(name, step) for step in tries[0]])
        # Each step of a case is judged by its quickest try.
        case = _worst([_best([self._by_time(name, step) for step in same]) for same in zip(*tries, strict=True)])
        if case.outcome is Outcome.LOST and len(tries) < LEAST_TIMED_LOSSES:
            return replace(case, outcome=Outcome.UNSURE, what="It was slow once, and there was no time to try again.")
        return case

    def _expected_tokens(self, step: Step) -> int:
        return round_down(step.shared_tokens, self.block_tokens)

    def _by_count(self, name: Name, step: Step) -> Case:
        expected_tokens, got_tokens = self._expected_tokens(step), step.sent.reply.cached_tokens
        if got_tokens is None:
            return Case(name, Outcome.UNSURE, expected_tokens, what="The server gave no count for it.")
        if not expected_tokens:
            return Case(name, Outcome.UNSURE, 0, got_tokens, "The prompt was shorter than a block.")
        # A slight rewrite of the prompt's end costs a whole block when it happens to cross a boundary.
        if got_tokens and got_tokens >= round_down(step.shared_tokens - SLIGHT_TOKENS // 2, self.block_tokens):
            return Case(name, Outcome.KEPT, expected_tokens, got_tokens)
        return Case(name, outcome_of(expected_tokens, got_tokens), expected_tokens, got_tokens)

    def _by_time(self, name: Name, step: Step) -> Case:
        expected_tokens = self._expected_tokens(step)
        if not self.scale or not expected_tokens:
            return Case(name, Outcome.UNSURE, expected_tokens, what="It has no count, and was too quick to time.")
        new_tokens = max(0, step.sent.prompt_tokens - expected_tokens)
        outcome = self.scale.outcome(step.sent.ttft_s, expected_tokens, new_tokens)
        if outcome is Outcome.UNSURE:
            return Case(name, outcome, expected_tokens, what="Its time lay between that of a hit and that of a miss.")
        got_tokens = max(0, round(expected_tokens - self.scale.lost_tokens(step.sent.ttft_s, new_tokens)))
        return Case(name, outcome, expected_tokens, got_tokens)

    async def explained(self, case: Case, steps: list[Step]) -> Case:
        """Adds the cause and the fix of a loss. The server's own tokens show a rewrite, even where times cannot."""
        if case.name is Name.OWN_REPLY and case.ok and not self.is_timed(case.name, steps):
            step = steps[0]
            if (case.got_tokens or 0) <= step.earlier.prompt_tokens < (case.expected_tokens or 0):
                return replace(case, what="The reply is computed again, which costs as many tokens as it is long.")
        is_certain = case.outcome is Outcome.KEPT and self.evidence is Evidence.COUNTS
        if is_certain or case.expected_tokens is None:
            return case
        step, rewritten_tokens = await self._largest_rewrite(case.name, steps)
        kept_tokens = step.earlier.prompt_tokens - (rewritten_tokens or 0)
        if outcome_of(step.earlier.prompt_tokens, kept_tokens) is Outcome.LOST:
            got_tokens = kept_tokens if case.got_tokens is None else min(case.got_tokens, kept_tokens)
            case = replace(case, outcome=Outcome.LOST, got_tokens=got_tokens, rewritten_tokens=rewritten_tokens)
            what = f"The chat template rewrites the last {rewritten_tokens:,} tokens of the earlier prompt."
            if case.name is Name.LATE_SYSTEM_MESSAGE:
                return replace(case, what=what, fix=LATE_SYSTEM_FIX)
            option = await find_cure([step.earlier.request, step.sent.request], self.server.tokens)
            return replace(case, what=what, fix=cure_words(option) if option else NO_CURE, option=option)
        if case.outcome is not Outcome.LOST:
            return case
        what, fix = self._server_cause(case.name, knows_template=rewritten_tokens is not None)
        return replace(case, what=what, fix=fix, rewritten_tokens=rewritten_tokens)

    async def _largest_rewrite(self, name: Name, steps: list[Step]) -> tuple[Step, int | None]:
        """Gives None for the tokens where the server does not show its prompts."""
        if name is Name.FORK or name in OTHER_APIS:
            return steps[-1], None
        rewrites = []
        for step in steps:
            before, after = await self.server.tokens(step.earlier.request), await self.server.tokens(step.sent.request)
            if not before or not after:
                return step, None
            rewrites.append((step, len(before) - common_prefix(before, after)))
        return max(rewrites, key=lambda rewrite: rewrite[1])

    def _server_cause(self, name: Name, knows_template: bool) -> tuple[str, str]:
        fixes = self.server.facts.fixes
        states_fix = f"To lose less, {fixes.checkpoints}."
        if fixes.whole_window_flag and self.server.resolved.kind is not Kind.RECURRENT:
            states_fix += f" On a sliding-window model, {fixes.whole_window_flag} cures it."
        if name in (Name.SIDE_CALL, Name.TWO_CONVERSATIONS):
            return "The other request pushed the conversation out of the cache.", fixes.slots
        if name is Name.FORK:
            return (
                "The server cannot go back to mid-prompt, as with window or recurrent layers.",
                states_fix,
            )
        if name in OTHER_APIS:
            return "A conversation that only grew was not reused in this API.", "Use the chat API where you can."
        if knows_template:
            what = "The template kept the prompt, yet the server lost it: it saved no state there, or evicted it."
            return what, f"{states_fix} Behind a router, keep each conversation on one replica."
        what = "Either the chat template rewrites the prompt, or the server lost it."
        return what, "Check the template alone, with check --model or check --chat-template."


def _lost_tokens(case: Case) -> int:
    return (case.expected_tokens or 0) - (case.got_tokens or 0)


def _rank(case: Case) -> tuple[int, int]:
    return _WORST_FIRST.index(case.outcome), -_lost_tokens(case)


def _worst(cases: list[Case]) -> Case:
    return min(cases, key=_rank)


def _best(cases: list[Case]) -> Case:
    return max(cases, key=_rank)
