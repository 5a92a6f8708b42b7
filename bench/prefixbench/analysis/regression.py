"""Compares a later run with an earlier one, arm by arm, for `report --fail-over`."""

from dataclasses import dataclass

from prefixbench.analysis.comparison import DRIFT_FACTOR, Side, compare
from prefixbench.analysis.tables import Run
from prefixbench.analysis.verdict import COMPARED, Verdict
from prefixbench.core.messages import Json


@dataclass(frozen=True)
class Comparison:
    """A later run's arms against those of the same name in an earlier one."""

    pairs: list[tuple[Json, Json]]  # the earlier row, and the later one with its fields from `compare`
    missing: list[str]

    @classmethod
    def of(cls, earlier: Run, earlier_rows: list[Json], later: Run, later_rows: list[Json]) -> "Comparison | None":
        rows = {row["arm"]: row for row in later_rows}
        shared = [(old, rows[old["arm"]]) for old in earlier_rows if old["arm"] in rows]
        if not shared:
            return None
        compared = compare([(Side(later, new), Side(earlier, old)) for old, new in shared])
        pairs = [(old, new | fields) for (old, new), fields in zip(shared, compared, strict=True)]
        return cls(pairs, [old["arm"] for old in earlier_rows if old["arm"] not in rows])

    def regressions(self, tolerance_pct: float) -> list[str]:
        """An arm that cannot be compared counts too: a gate must not pass for lack of data."""
        found = [f"{name} is missing" for name in self.missing]
        for old, new in self.pairs:
            if old["status"] == new["status"] == "skipped":
                continue
            reason = _why_not_compared(old, new)
            if reason:
                found.append(f"{new['arm']} cannot be compared ({reason})")
            limit = 1 + tolerance_pct / 100
            if _least_token_ratio(new) > limit:
                before, after = old["uncached_per_conversation"], new["uncached_per_conversation"]
                found.append(f"{new['arm']}: uncached tokens {before:,.0f} → {after:,.0f}")
            # The tolerance is the user's own allowance for drift, so it takes the place of ours.
            if (new["wait_s_ratio_low"] or 0) * (DRIFT_FACTOR if new["timed_apart"] else 1) > limit:
                found.append(f"{new['arm']}: wait {old['wait_s']:,.4g} → {new['wait_s']:,.4g}")
        return found


def _why_not_compared(old: Json, new: Json) -> str | None:
    if old["status"] != "ok":
        return f"the earlier arm is marked {old['status']}"
    both_untimed = old["wait_s"] is None and new["wait_s"] is None
    if new["time_verdict"] not in COMPARED and not (both_untimed and new["time_verdict"] == Verdict.NOT_TIMED):
        return str(new["time_verdict"])
    return None if new["token_verdict"] in COMPARED else str(new["token_verdict"])


def _least_token_ratio(row: Json) -> float:
    """Exact counts that rose need no interval."""
    if row["token_verdict"] == Verdict.MORE_TOKENS and not row["overlapping"]:
        return float(row["uncached_ratio"])
    return float(row["uncached_ratio_low"] or 0)
