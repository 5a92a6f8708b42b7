"""All that is known of one arm: its status, its numbers, and how they compare with its baseline's."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

from prefixbench.analysis.measures import (
    Affinity,
    LedgerSums,
    Retention,
    SideWork,
    TaskResults,
    Times,
    Tokens,
    UnderLoad,
)
from prefixbench.analysis.stats import Interval
from prefixbench.analysis.verdict import Verdict

Unit = Literal["conversation", "round", "repeat"]


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    SKIPPED = "skipped"
    INCOMPLETE = "incomplete"
    DAMAGED = "damaged"


class Scripted(StrEnum):
    """A part of an arm's results that rests on the script, and not on a model."""

    SUMMARIES = "summaries"
    TASK_BOUNDARIES = "task boundaries"
    NEEDED_DETAILS = "needed details"


@dataclass(frozen=True)
class Change:
    """An arm's mean as a multiple of its baseline's."""

    ratio: float
    interval: Interval | None  # of the ratio; None with too few units
    baseline_mean: float | None

    def difference(self, ratio: float | None) -> float | None:
        """Turns the ratio, or one of its bounds, into a difference from the baseline."""
        if ratio is None or self.baseline_mean is None:
            return None
        return (ratio - 1) * self.baseline_mean


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How an arm compares with its baseline."""

    unit: Unit = "conversation"
    verdict: Verdict = Verdict.NO_BASELINE
    time_verdict: Verdict = Verdict.NO_BASELINE
    token_verdict: Verdict = Verdict.NO_BASELINE
    timed_apart: bool = False  # the two did not take turns, so the machine's speed may have drifted
    uncached: Change | None = None
    wait: Change | None = None
    tasks_lost: tuple[str, ...] = ()  # which the baseline solved more often
    tasks_gained: tuple[str, ...] = ()

    def fields(self) -> dict[str, Any]:
        """Gives the flat fields that JSON and CSV show."""
        return {
            "unit": self.unit,
            "verdict": self.verdict,
            "time_verdict": self.time_verdict,
            "token_verdict": self.token_verdict,
            "timed_apart": self.timed_apart,
            **_change_fields("uncached", self.uncached),
            **_change_fields("wait_s", self.wait),
            "tasks_lost": ", ".join(self.tasks_lost) or None,
            "tasks_gained": ", ".join(self.tasks_gained) or None,
        }


def _change_fields(measure: str, change: Change | None) -> dict[str, float | None]:
    interval = change.interval if change else None
    ratios = {
        "": change.ratio if change else None,
        "_low": interval.low if interval else None,
        "_high": interval.high if interval else None,
    }
    fields = {}
    for ending, ratio in ratios.items():
        fields[f"{measure}_ratio{ending}"] = ratio
        fields[f"{measure}_change{ending}"] = change.difference(ratio) if change else None
    return fields


@dataclass(frozen=True, kw_only=True)
class ArmSummary:
    """One row of a report."""

    arm: str
    strategy: str
    label: str
    group: str = ""  # its case and its point of the sweep, as they stand in its name
    source: Literal["measured", "simulated", "demo"]
    scripted: tuple[Scripted, ...] = ()
    status: Status
    failed: int  # requests
    error: str | None = None
    conversations: int
    turns: int
    requests: int
    tokens: Tokens
    times: Times
    affinity: Affinity = field(default_factory=Affinity)
    load: UnderLoad = field(default_factory=UnderLoad)
    ledger: LedgerSums = field(default_factory=LedgerSums)
    side_work: SideWork = field(default_factory=SideWork)
    retention: Retention = field(default_factory=Retention)
    task_results: TaskResults = field(default_factory=TaskResults)
    overlapping: bool = False
    cold: str | None = None
    counters_agree: bool | None = None
    point: dict[str, Any] = field(default_factory=dict)  # its case, and its value of each swept key
    cost: float | None = None
    baseline: str
    comparison: Comparison = field(default_factory=Comparison)

    @property
    def is_ok(self) -> bool:
        return self.status is Status.OK

    @property
    def case(self) -> str | None:
        return self.point.get("case")

    def fields(self) -> dict[str, Any]:
        """Gives the flat fields that JSON, CSV and `Run.summary` show."""
        fields = {
            "arm": self.arm,
            "strategy": self.strategy,
            "label": self.label,
            "group": self.group,
            "source": self.source,
            "scripted": ", ".join(self.scripted) or None,
            "status": self.status.value,
            "failed": self.failed,
            "error": self.error,
            "conversations": self.conversations,
            "turns": self.turns,
            "requests": self.requests,
        }
        for part in (self.tokens, self.times, self.affinity, self.load, self.ledger, self.side_work, self.retention):
            fields |= asdict(part)
        return {
            **fields,
            **asdict(self.task_results),
            "overlapping": self.overlapping,
            "cold": self.cold,
            "counters_agree": self.counters_agree,
            **self.point,
            "cost": self.cost,
            "baseline": self.baseline,
            **self.comparison.fields(),
        }
