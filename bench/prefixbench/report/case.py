"""The arms that answer one question together, and the measure by which they are judged."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import BETTER, COMPARED, Verdict
from prefixbench.models import is_weightless
from prefixbench.report.measure import Measure
from prefixbench.results.meta import RunMeta, ServerDescription

MOST_ADVISED_RATIO = 0.98  # a smaller gain is not worth a change
CLOSE_RATIO = 1.1  # arms this near the best one count as equally good


@dataclass(frozen=True)
class Case:
    name: str | None
    arms: list[ArmSummary]
    meta: RunMeta | None  # the demo's results have none

    @cached_property
    def finished(self) -> list[ArmSummary]:
        return [arm for arm in self.arms if arm.is_ok]

    @cached_property
    def rivals(self) -> list[ArmSummary]:
        """Gives the arms that were meant to be compared with another."""
        return [arm for arm in self.arms if arm.comparison.verdict != Verdict.BASELINE]

    @cached_property
    def servers(self) -> list[ServerDescription]:
        if not self.meta:
            return []
        names = dict.fromkeys(self.meta["arms"][arm.arm]["server"] for arm in self.finished)
        return [self.meta["servers"][name] for name in names if name in self.meta["servers"]]

    @cached_property
    def has_real_times(self) -> bool:
        """Says whether there are times, and whether they tell anything about a real model."""
        if all(arm.times.wait_s is None for arm in self.finished):
            return False
        is_measured = self.arms[0].source == "measured"
        return not (is_measured and any(is_weightless(server["model"] or "") for server in self.servers))

    @cached_property
    def measure(self) -> Measure:
        """Time decides, unless it says nothing of a real model, or cannot be compared where tokens can."""
        if all(arm.tokens.uncached_tokens is None for arm in self.finished):
            return Measure.TIME
        if not self.has_real_times:
            return Measure.TOKENS
        by_time = any(arm.comparison.time_verdict in COMPARED for arm in self.rivals)
        by_tokens = any(arm.comparison.token_verdict in COMPARED for arm in self.rivals)
        return Measure.TOKENS if by_tokens and not by_time else Measure.TIME

    @property
    def shown_measures(self) -> tuple[Measure, ...]:
        """Gives the measure that decides, and then the other one if it means anything."""
        if self.measure is Measure.TIME:
            return Measure.TIME, Measure.TOKENS
        return (Measure.TOKENS, Measure.TIME) if self.has_real_times else (Measure.TOKENS,)

    def verdict(self, arm: ArmSummary) -> Verdict:
        return self.measure.shown_verdict(arm)

    def base(self, arm: ArmSummary) -> ArmSummary:
        return next(other for other in self.arms if other.arm == arm.baseline)

    def changed_settings(self, arm: ArmSummary) -> dict[str, Any]:
        """Gives the swept settings in which an arm differs from its baseline. There are none for a rival strategy."""
        base = self.base(arm)
        return {key: value for key, value in arm.point.items() if value != base.point.get(key)}

    def varied_settings(self, arm: ArmSummary) -> dict[str, Any]:
        """Gives the arm's value of each setting that is not the same in all arms of this case."""
        return {key: value for key, value in arm.point.items() if any(a.point.get(key) != value for a in self.arms)}

    def worth_a_change(self, arms: Iterable[ArmSummary]) -> list[ArmSummary]:
        better = [arm for arm in arms if self.verdict(arm) in BETTER and not self.gains_by_older_rules(arm)]
        return [arm for arm in better if self.measure.ratio(arm) <= MOST_ADVISED_RATIO]

    def gains_by_older_rules(self, arm: ArmSummary) -> bool:
        """Says whether an arm's saving of tokens comes only from the replies that format 1 charged for."""
        if not self.meta or self.meta["format"] != 1 or arm.comparison.token_verdict not in BETTER:
            return False
        ours, base = _tokens_without_replies(arm), _tokens_without_replies(self.base(arm))
        return ours is not None and base is not None and ours >= base

    def near_the_best(self, arms: list[ArmSummary]) -> list[ArmSummary]:
        least_ratio = min(map(self.measure.ratio, arms))
        return [arm for arm in arms if self.measure.ratio(arm) <= CLOSE_RATIO * least_ratio]

    def amounts(self, arm: ArmSummary) -> str:
        ours = self.measure.amount(arm).removesuffix(" tokens")
        return f"{ours} against {self.measure.amount(self.base(arm))} per conversation"

    def mends_agent(self, arm: ArmSummary) -> bool:
        return self.meta is not None and self.meta["arms"][arm.arm]["mends_agent"]


def _tokens_without_replies(arm: ArmSummary) -> int | None:
    if arm.tokens.uncached_tokens is None or arm.ledger.reply_tokens is None:
        return None
    return arm.tokens.uncached_tokens - arm.ledger.reply_tokens


def cases_of(arms: list[ArmSummary], meta: RunMeta | None) -> list[Case]:
    names = dict.fromkeys(arm.case for arm in arms)
    return [Case(name, [arm for arm in arms if arm.case == name], meta) for name in names]
