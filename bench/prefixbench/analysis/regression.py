"""Compares a later run with an earlier one, arm by arm, for `report --fail-over`."""

from dataclasses import dataclass, replace

from prefixbench.analysis.arm_summary import ArmSummary, Status
from prefixbench.analysis.comparison import DRIFT_FACTOR, Side, compare
from prefixbench.analysis.frames import RunFrames
from prefixbench.analysis.verdict import COMPARED, Verdict


@dataclass(frozen=True)
class RunComparison:
    """A later run's arms against those of the same name in an earlier one."""

    pairs: list[tuple[ArmSummary, ArmSummary]]  # the earlier arm, and the later one as compared with it
    missing: list[str]

    def regressions(self, tolerance_pct: float) -> list[str]:
        """An arm that cannot be compared counts too: a gate must not pass for lack of data."""
        found = [f"{name} is missing" for name in self.missing]
        limit = 1 + tolerance_pct / 100
        for old, new in self.pairs:
            if old.status == new.status == Status.SKIPPED:
                continue
            reason = _why_not_compared(old, new)
            if reason:
                found.append(f"{new.arm} cannot be compared ({reason})")
            if new.comparison.verdict == Verdict.SOLVES_FEWER:
                found.append(
                    f"{new.arm}: tasks solved {old.task_results.tasks_solved} → {new.task_results.tasks_solved}"
                )
            if _least_token_ratio(new) > limit:
                before, after = old.tokens.uncached_per_conversation, new.tokens.uncached_per_conversation
                found.append(f"{new.arm}: uncached tokens {before:,.0f} → {after:,.0f}")
            if _least_wait_ratio(new) > limit:
                found.append(f"{new.arm}: wait {old.times.wait_s:,.4g} → {new.times.wait_s:,.4g}")
        return found


def compare_runs(
    earlier: RunFrames, earlier_arms: list[ArmSummary], later: RunFrames, later_arms: list[ArmSummary]
) -> RunComparison | None:
    """Gives None where the runs have no arm of the same name."""
    by_name = {arm.arm: arm for arm in later_arms}
    shared = [(old, by_name[old.arm]) for old in earlier_arms if old.arm in by_name]
    if not shared:
        return None
    comparisons = compare([(Side(later, new), Side(earlier, old)) for old, new in shared])
    pairs = [(old, replace(new, comparison=found)) for (old, new), found in zip(shared, comparisons, strict=True)]
    return RunComparison(pairs, [old.arm for old in earlier_arms if old.arm not in by_name])


def _why_not_compared(old: ArmSummary, new: ArmSummary) -> str | None:
    if not old.is_ok:
        return f"the earlier arm is marked {old.status}"
    time_verdict, token_verdict = new.comparison.time_verdict, new.comparison.token_verdict
    both_untimed = old.times.wait_s is None and new.times.wait_s is None and time_verdict == Verdict.NOT_TIMED
    if time_verdict not in COMPARED and not both_untimed:
        return time_verdict
    return None if token_verdict in COMPARED else token_verdict


def _least_token_ratio(arm: ArmSummary) -> float:
    """Exact counts that rose need no interval."""
    change = arm.comparison.uncached
    if change is None:
        return 0
    if arm.comparison.token_verdict == Verdict.MORE_TOKENS and not arm.overlapping:
        return change.ratio
    return change.interval.low if change.interval else 0


def _least_wait_ratio(arm: ArmSummary) -> float:
    """The tolerance is the user's own allowance for drift, so ours is taken out of the interval again."""
    change = arm.comparison.wait
    if change is None or change.interval is None:
        return 0
    return change.interval.low * (DRIFT_FACTOR if arm.comparison.timed_apart else 1)
