"""The two things by which arms are judged: waiting time and uncached tokens."""

from enum import Enum

from prefixbench.analysis.arm_summary import ArmSummary, Change
from prefixbench.analysis.verdict import Verdict
from prefixbench.report.phrases import factor


class Measure(Enum):
    TIME = "waiting time"
    TOKENS = "uncached tokens"

    def mean(self, arm: ArmSummary) -> float | None:
        """Gives the arm's mean for one conversation."""
        return arm.times.wait_s if self is Measure.TIME else arm.tokens.uncached_per_conversation

    def change(self, arm: ArmSummary) -> Change | None:
        return arm.comparison.wait if self is Measure.TIME else arm.comparison.uncached

    def ratio(self, arm: ArmSummary) -> float:
        """Gives the arm's mean as a multiple of its baseline's, or 1 where they were not compared."""
        change = self.change(arm)
        return change.ratio if change else 1.0

    def verdict(self, arm: ArmSummary) -> Verdict:
        return arm.comparison.time_verdict if self is Measure.TIME else arm.comparison.token_verdict

    def effect_against(self, ratio: float, other: str) -> str:
        """Says the same, and names the baseline."""
        return f"{self.effect(ratio)} {'as' if ratio >= 1 else 'than'} with {other}"

    def shown_verdict(self, arm: ArmSummary) -> Verdict:
        """Gives the verdict for a report that judges by this measure. One on an idle strategy would mislead."""
        if arm.comparison.verdict in (Verdict.NEVER_ACTED, Verdict.SOLVES_FEWER):
            return arm.comparison.verdict
        return self.verdict(arm)

    @property
    def axis_label(self) -> str:
        return "Wait per conversation (s)" if self is Measure.TIME else "Uncached tokens per conversation"

    def amount(self, arm: ArmSummary) -> str:
        """Writes the arm's mean with its unit."""
        value = self.mean(arm)
        if value is None:
            return "unknown"
        if self is Measure.TOKENS:
            return f"{value:,.0f} tokens"
        return f"{value:,.0f} s" if value >= 99.95 else f"{value:#.3g} s"

    def effect(self, ratio: float) -> str:
        """Says what a ratio to the baseline means, in words that can follow a subject."""
        if self is Measure.TIME:
            size = f"{factor(ratio)} times as long" if ratio >= 1 else f"{1 - ratio:.0%} less"
            return f"makes you wait {size}"
        size = f"{factor(ratio)} times as many" if ratio >= 1 else f"{1 - ratio:.0%} fewer"
        return f"makes the server compute {size} tokens"
