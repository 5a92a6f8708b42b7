"""Compares arms with their baselines: for waiting time, and apart from that for uncached tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from prefixbench.analysis.arm_summary import ArmSummary, Change, Comparison, Status, Unit
from prefixbench.analysis.frames import RunFrames
from prefixbench.analysis.stats import Interval, Ratio, joint_intervals, paired_ratio, with_pooled_error
from prefixbench.analysis.verdict import BETTER, WORSE, Verdict
from prefixbench.models import is_weightless
from prefixbench.results.meta import ArmMeta, RunMeta, ServerDescription

# Between arms that did not take turns, a busy machine alone can change the wait by this factor.
DRIFT_FACTOR = 1.5
SAME_TOKENS_SHARE = 0.01


@dataclass(frozen=True)
class Side:
    """One arm of a comparison."""

    run: RunFrames
    summary: ArmSummary

    @property
    def arm(self) -> ArmMeta:
        return self.run.meta["arms"][self.summary.arm]

    @property
    def server(self) -> ServerDescription:
        return self.run.meta["servers"][self.arm["server"]]

    @cached_property
    def passes(self) -> pd.DataFrame:
        return pd.DataFrame(self.run.passes[self.run.passes.arm == self.summary.arm]).sort_values("repeat")

    @cached_property
    def conversations(self) -> pd.DataFrame:
        return pd.DataFrame(self.run.conversations[self.run.conversations.arm == self.summary.arm])

    @property
    def runs_tasks(self) -> bool:
        """Whether the user's own agent made the requests, so that they differ from arm to arm."""
        return bool(self.arm["workload"]["kind"] == "command")

    def times_solved(self) -> "pd.Series[int]":
        """Gives, for each task, in how many repeats it was solved."""
        return pd.Series(self.run.tasks[self.run.tasks.arm == self.summary.arm].groupby("conversation").solved.sum())

    def means(self, unit: Unit, column: str) -> "pd.Series[float]":
        """A conversation that each repeat plays again is still one unit."""
        keys = [unit]
        if unit != "repeat" and self.arm["fresh_repeats"]:
            keys.append("repeat")
        return pd.Series(self.conversations.groupby(keys)[column].mean(skipna=False))


@dataclass(frozen=True)
class Contrast:
    """What the numbers of two arms say, before the report's other comparisons are taken into account."""

    unit: Unit
    refusal: Verdict | None = None  # why nothing is compared
    obstacle: Verdict | None = None  # why the times are not
    wait: Ratio | None = None
    tokens: Ratio | None = None
    tokens_are_exact: bool = False  # a rerun would give the same counts
    times_count: bool = True  # those of a weightless model do not
    took_turns: bool = False


def baseline_of(meta: RunMeta, name: str) -> str:
    """Gives the first strategy at the same point of the sweep. For that one, it is its own first setting."""
    own = meta["arms"][name]
    arms = {other: arm for other, arm in meta["arms"].items() if arm["point"].get("case") == own["point"].get("case")}
    first_here = next(other for other, arm in arms.items() if arm["point"] == own["point"])
    if first_here != name:
        return first_here
    return next(other for other, arm in arms.items() if arm["workload"] == own["workload"])


def compare(pairs: Sequence[tuple[Side, Side]]) -> list[Comparison]:
    """Compares each arm with its baseline. All pairs of a report must come at once."""
    contrasts = _with_pooled_noise(pairs, [_contrast(ours, base) for ours, base in pairs])
    token_intervals = joint_intervals([contrast.tokens for contrast in contrasts])
    # No advice rests on a weightless model's times, so they must not widen the other intervals.
    real = joint_intervals([contrast.wait if contrast.times_count else None for contrast in contrasts])
    weightless = joint_intervals([None if contrast.times_count else contrast.wait for contrast in contrasts])
    return [
        _judge(ours, base, contrasts[index], real[index] or weightless[index], token_intervals[index])
        for index, (ours, base) in enumerate(pairs)
    ]


def _with_pooled_noise(pairs: Sequence[tuple[Side, Side]], contrasts: list[Contrast]) -> list[Contrast]:
    """Arms that took turns with one baseline met the same machine, so they share what they show of its noise."""
    by_baseline: dict[str, dict[int, Ratio]] = {}
    for index, ((_, base), contrast) in enumerate(zip(pairs, contrasts, strict=True)):
        if contrast.took_turns and contrast.wait:
            by_baseline.setdefault(base.summary.arm, {})[index] = contrast.wait
    pooled = list(contrasts)
    for ratios in by_baseline.values():
        for index, ratio in zip(ratios, with_pooled_error(list(ratios.values())), strict=True):
            pooled[index] = replace(contrasts[index], wait=ratio)
    return pooled


def _judge(
    ours: Side, base: Side, contrast: Contrast, wait_interval: Interval | None, token_interval: Interval | None
) -> Comparison:
    token_verdict = contrast.refusal or _token_verdict(contrast, token_interval)
    time_verdict = contrast.refusal or contrast.obstacle or _time_verdict(contrast.wait, wait_interval)
    verdict = time_verdict
    if (time_verdict == Verdict.NOT_TIMED or not contrast.times_count) and token_verdict != Verdict.NO_COUNTS:
        verdict = token_verdict
    if _never_acted(ours) and not contrast.refusal and verdict not in (*BETTER, *WORSE):
        verdict = Verdict.NEVER_ACTED
    tasks_lost: tuple[str, ...] = ()
    tasks_gained: tuple[str, ...] = ()
    if ours.runs_tasks and not contrast.refusal:
        gaps = ours.times_solved() - base.times_solved()
        tasks_lost, tasks_gained = tuple(gaps.index[gaps < 0]), tuple(gaps.index[gaps > 0])
        if gaps.sum() < 0:  # giving up early is no way to be fast
            verdict = Verdict.SOLVES_FEWER
    return Comparison(
        unit=contrast.unit,
        verdict=verdict,
        time_verdict=time_verdict,
        token_verdict=token_verdict,
        timed_apart=bool(contrast.wait and contrast.wait.drift > 1),
        uncached=_change(contrast.tokens, token_interval, base.summary.tokens.uncached_per_conversation),
        wait=_change(contrast.wait, wait_interval, base.summary.times.wait_s),
        tasks_lost=tasks_lost,
        tasks_gained=tasks_gained,
    )


def _change(ratio: Ratio | None, interval: Interval | None, baseline_mean: float | None) -> Change | None:
    return Change(ratio.value, interval, baseline_mean) if ratio else None


def _contrast(ours: Side, base: Side) -> Contrast:
    """Once conversations compete, they are no longer independent, and the repeat is the unit."""
    competing = ours.arm["load"]["competing"] or base.arm["load"]["competing"]
    unit: Unit = "repeat" if competing else "conversation"
    refusal = _refusal(ours, base)
    if refusal:
        return Contrast(unit, refusal)
    exact = not (ours.arm["load"]["overlapping"] or base.arm["load"]["overlapping"] or ours.runs_tasks)
    tokens = [side.means(unit, "uncached_tokens") for side in (ours, base)]
    if exact and unit == "repeat" and not ours.arm["fresh_repeats"]:
        tokens = [values.head(1) for values in tokens]  # the other repeats are copies of the first
    in_one_sitting = ours.passes.sitting.notna().all() and list(ours.passes.sitting) == list(base.passes.sitting)
    took_turns = in_one_sitting and all((side.passes.rounds > 1).all() for side in (ours, base))
    time_unit: Unit = unit
    if took_turns and ours.passes.rounds.sum() < len(ours.conversations):
        time_unit = "round"  # the conversations of a round met the same machine
    is_simulated = ours.run.meta["source"] == "simulated"
    drift = 1.0 if is_simulated or took_turns or (in_one_sitting and competing) else DRIFT_FACTOR
    obstacle = _obstacle(ours, base)
    wait = None if obstacle else paired_ratio(ours.means(time_unit, "wait_s"), base.means(time_unit, "wait_s"), drift)
    times_count = is_simulated or not is_weightless(ours.server["model"] or "")
    token_ratio = paired_ratio(tokens[0], tokens[1])
    return Contrast(time_unit, None, obstacle, wait, token_ratio, exact, times_count, bool(took_turns))


def _refusal(ours: Side, base: Side) -> Verdict | None:
    if ours.summary.status != Status.OK:
        return Verdict(ours.summary.status)
    if ours is base:
        return Verdict.BASELINE
    if base.summary.status != Status.OK:
        return Verdict.NO_BASELINE
    if ours.run.meta["format"] != base.run.meta["format"]:
        return Verdict.OLDER_RULES
    turns = [side.means("conversation", "turns").to_dict() for side in (ours, base)]
    same_script = ours.arm["script"] == base.arm["script"] and ours.arm["workload"]["kind"] != "agent"
    return None if same_script and (ours.runs_tasks or turns[0] == turns[1]) else Verdict.DIFFERENT_WORK


def _obstacle(one: Side, other: Side) -> Verdict | None:
    """Says why the two cannot be compared for time."""
    if one.run.meta["source"] != other.run.meta["source"]:
        return Verdict.SIMULATED_AGAINST_MEASURED
    if one.summary.load.client_bound or other.summary.load.client_bound:
        return Verdict.CLIENT_TOO_SLOW
    if len({*one.passes.hardware, *other.passes.hardware}) > 1 and one.run.meta["source"] == "measured":
        return Verdict.UNLIKE_HARDWARE
    if one.server["engine"] != other.server["engine"] and not _can_be_ranked(one.server, other.server):
        return Verdict.ENGINES_NOT_RANKED
    return None


def _can_be_ranked(one: ServerDescription, other: ServerDescription) -> bool:
    """Engines are ranked only with the same model, precision and template, and never on a CPU fallback."""
    if not (one["rankable"] and other["rankable"] and one["model"] and one["template"]):
        return False
    same_model = one["model"] == other["model"] and one["template"] == other["template"]
    return same_model and _precision(one) == _precision(other)


def _precision(server: ServerDescription) -> str:
    return str(server["precision"]).replace("float", "f")


def _never_acted(side: Side) -> bool:
    known = len(side.passes) > 0 and side.passes.acted.notna().all()
    return bool(known and not side.passes.acted.any() and not side.arm["is_control"])


def _time_verdict(ratio: Ratio | None, interval: Interval | None) -> Verdict:
    if ratio is None:
        return Verdict.NOT_TIMED
    if interval is None:
        return Verdict.TOO_FEW
    if interval.high < 1:
        return Verdict.FASTER
    return Verdict.SLOWER if interval.low > 1 else Verdict.UNCLEAR


def _token_verdict(contrast: Contrast, interval: Interval | None) -> Verdict:
    """Exact counts have no noise, so there it is enough that every unit agrees."""
    ratio = contrast.tokens
    if ratio is None:
        return Verdict.NO_COUNTS
    if contrast.tokens_are_exact and abs(ratio.value - 1) < SAME_TOKENS_SHARE:
        return Verdict.SAME_TOKENS
    excludes_one = interval is not None and not interval.low <= 1 <= interval.high
    if excludes_one or (contrast.tokens_are_exact and ratio.is_unanimous):
        return Verdict.FEWER_TOKENS if ratio.value < 1 else Verdict.MORE_TOKENS
    return Verdict.UNCLEAR if interval else Verdict.TOO_FEW
