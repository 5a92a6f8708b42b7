"""Compares an arm with its baseline, or with the same arm of an earlier run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from prefixbench.analysis.stats import TOO_FEW, paired
from prefixbench.chat import Json

if TYPE_CHECKING:
    from prefixbench.analysis.tables import Run

MEASURES = {"uncached": "uncached_tokens", "wait_s": "wait_s"}


@dataclass(frozen=True)
class Side:
    run: "Run"
    row: Json

    @property
    def arm(self) -> Json:
        return dict(self.run.meta["arms"][self.row["arm"]])

    @property
    def server(self) -> Json:
        return dict(self.run.meta["servers"][self.arm["server"]])

    @property
    def machines(self) -> set[str]:
        return set(self.run.passes.hardware[self.run.passes.arm == self.row["arm"]])

    def means(self, unit: str, column: str) -> "pd.Series[float]":
        frame = self.run.conversations
        return pd.Series(frame[frame.arm == self.row["arm"]].groupby(unit)[column].mean(skipna=False))


def baseline_of(meta: Json, name: str) -> str:
    """The first strategy at the same point of the sweep. With one strategy, the first arm with the same workload."""
    case = meta["arms"][name]["point"].get("case")
    arms = {other: arm for other, arm in meta["arms"].items() if arm["point"].get("case") == case}
    key = "point" if len({arm["label"] for arm in arms.values()}) > 1 else "workload"
    return str(next(other for other, arm in arms.items() if arm[key] == arms[name][key]))


def compare(ours: Side, base: Side) -> Json:
    """Once conversations compete, they are no longer independent, and the repeat is the unit."""
    unit = "repeat" if ours.arm["load"]["competing"] or base.arm["load"]["competing"] else "conversation"
    fields: Json = dict.fromkeys(f"{measure}_change{end}" for measure in MEASURES for end in ("", "_low", "_high"))
    fields["unit"] = unit
    if ours.row["status"] != "ok":
        return fields | {"verdict": ours.row["status"]}
    if ours.row is base.row:
        return fields | {"verdict": "baseline"}
    if base.row["status"] != "ok":
        return fields | {"verdict": "no baseline"}
    if not _same_work(ours, base):
        return fields | {"verdict": "different work"}
    gaps = {name: paired(ours.means(unit, column), base.means(unit, column)) for name, column in MEASURES.items()}
    if objection := _objection(ours, base):
        verdict, gaps["wait_s"] = objection, None
    elif wait := gaps["wait_s"]:
        verdict = wait.verdict()
    else:
        verdict = gaps["uncached"].verdict("fewer tokens", "more tokens") if gaps["uncached"] else "not timed"
    for name, gap in gaps.items():
        if gap:
            fields |= {f"{name}_change": gap.mean, f"{name}_change_low": gap.low, f"{name}_change_high": gap.high}
    return fields | {"verdict": verdict}


def _same_work(one: Side, other: Side) -> bool:
    turns = [side.means("conversation", "turns").to_dict() for side in (one, other)]
    same_script = one.arm["script"] == other.arm["script"] and one.arm["workload"]["kind"] != "agent"
    return same_script and turns[0] == turns[1]


def _objection(one: Side, other: Side) -> str | None:
    """Why the two cannot be compared for time."""
    if one.run.meta["source"] != other.run.meta["source"]:
        return "simulated against measured"
    if one.row["client_bound"] or other.row["client_bound"]:
        return "client too slow"
    if len(one.machines | other.machines) > 1 and one.run.meta["source"] == "measured":
        return "unlike hardware"
    a, b = one.server, other.server
    # Engines are ranked only at equal precision and template, and never on a CPU fallback.
    alike = all(a[key] and a[key] == b[key] for key in ("model", "template")) and _precision(a) == _precision(b)
    return None if a["engine"] == b["engine"] or (alike and a["rankable"] and b["rankable"]) else "engines not ranked"


def _precision(server: Json) -> str:
    return str(server["precision"]).replace("float", "f")


@dataclass(frozen=True)
class Comparison:
    """A later run's arms against those of the same name in an earlier one."""

    pairs: list[tuple[Json, Json]]  # the earlier row, and the later one with its fields from `compare`
    missing: list[str]

    @classmethod
    def of(cls, earlier: "Run", earlier_rows: list[Json], later: "Run", later_rows: list[Json]) -> "Comparison | None":
        rows = {row["arm"]: row for row in later_rows}
        shared = [(old, rows[old["arm"]]) for old in earlier_rows if old["arm"] in rows]
        pairs = [(old, new | compare(Side(later, new), Side(earlier, old))) for old, new in shared]
        return cls(pairs, [old["arm"] for old in earlier_rows if old["arm"] not in rows]) if pairs else None

    def regressions(self, tolerance_pct: float) -> list[str]:
        """An arm that cannot be compared counts too: a gate must not pass for lack of data."""
        found = [f"{name} is missing" for name in self.missing]
        for old, new in self.pairs:
            if old["status"] != "ok":
                continue
            lows = new["uncached_change_low"], new["wait_s_change_low"]
            timed = None not in (old["wait_s"], new["wait_s"])
            if new["verdict"] == TOO_FEW or lows == (None, None) or (timed and lows[1] is None):
                found.append(f"{new['arm']} cannot be compared ({new['verdict']})")
            for low, field, what in zip(
                lows, ("uncached_per_conversation", "wait_s"), ("uncached tokens", "wait"), strict=True
            ):
                if low is not None and low > old[field] * tolerance_pct / 100:
                    found.append(f"{new['arm']}: {what} {old[field]:,.4g} → {new[field]:,.4g}")
        return found
