"""The two things by which arms are judged: waiting time and uncached tokens."""

from enum import Enum

from prefixbench.analysis.arm_summary import ArmSummary, Change
from prefixbench.analysis.verdict import Verdict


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

    @property
    def axis_label(self) -> str:
        return "Wait per conversation (s)" if self is Measure.TIME else "Uncached tokens per conversation"
