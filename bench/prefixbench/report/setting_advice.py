"""Says what a sweep found: which setting to choose, and under which load reuse collapses."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import BETTER, WORSE
from prefixbench.report.case import CLOSE_RATIO, Case
from prefixbench.report.glossary import CHOICES, circumstances, setting
from prefixbench.report.measure import Measure
from prefixbench.report.phrases import capitalised, factor, listed
from prefixbench.report.strategy_advice import as_baseline, what_is_kept

COLLAPSE_RATIO = 1.5  # of the uncached tokens, to those under the lightest load
PRESSURE_KEYS = ("load.concurrency", "load.rate_per_s", "load.side_per_s")


def is_choice(key: str) -> bool:
    """A server or a strategy can be set up in another way. The model, the load and the workload are given."""
    if key == "server.model":
        return False
    return key.startswith(("server.", "strategies.")) or key == "load.pin_slots"


def setting_advice(case: Case) -> list[str]:
    """Gives no sentence unless some setting made a clear difference."""
    rivals = [arm for arm in case.rivals if case.changed_settings(arm)]
    choices = [arm for arm in rivals if all(map(is_choice, case.changed_settings(arm)))]
    under_other_load = [arm for arm in rivals if arm not in choices]
    collapse = _collapse(case)
    if collapse and case.measure is Measure.TOKENS:
        return collapse + _choice(case, choices)
    return collapse + _choice(case, choices) + _effect_of_load(case, under_other_load)


def _simplest(case: Case, arms: list[ArmSummary]) -> ArmSummary:
    """Of arms that do about equally, gives the one that changes fewest settings: the others made no difference."""
    return min(arms, key=lambda arm: len(case.changed_settings(arm)))


def _settings(arm: ArmSummary, keys: Iterable[str]) -> str:
    return " and ".join(setting(key, arm.point.get(key)) for key in keys)


def _advise(verb: str, arm: ArmSummary, keys: list[str]) -> str:
    settings = _settings(arm, keys)
    return f"{CHOICES[settings]} ({settings})." if settings in CHOICES else f"{verb} {settings}."


def _given(case: Case, arm: ArmSummary) -> str:
    """Opens a sentence with the load and workload of the arm, where the sweep has several."""
    given = {key: value for key, value in case.varied_settings(arm).items() if not is_choice(key)}
    return f"with {circumstances(given)}, " if given else ""


def _choice(case: Case, arms: list[ArmSummary]) -> list[str]:
    better = case.worth_a_change(arms)
    if better:
        return _recommendation(case, case.near_the_best(better))
    worse = [arm for arm in arms if case.verdict(arm) in WORSE]
    if not worse:
        return []
    worst = _largest_loss(case, worse)
    keys = list(case.changed_settings(worst))
    loss = f"setting {_settings(worst, keys)} {case.measure.effect(case.measure.ratio(worst))}."
    return [_advise("Keep", case.base(worst), keys), capitalised(_given(case, worst) + loss)]


def _recommendation(case: Case, close: list[ArmSummary]) -> list[str]:
    """`close` holds the arms that do about as well as the best."""
    best = _simplest(case, close)
    base, keys = case.base(best), list(case.changed_settings(best))
    effect = case.measure.effect_against(case.measure.ratio(best), _settings(base, keys))
    sentences = [_advise("Set", best, keys), capitalised(f"{_given(case, best)}that {effect}: {case.amounts(best)}.")]
    if what_is_kept(best) != what_is_kept(base):
        sentences.append(f"The prompt then keeps {what_is_kept(best)}, against {what_is_kept(base)}.")
    others = []
    for arm in close:
        changed = case.changed_settings(arm)
        if arm is not best and arm.baseline == best.baseline and len(changed) == len(keys):
            others.append(_settings(arm, changed))
    if others:
        sentences.append(f"About as good: {listed(others)}.")
    return sentences


def _largest_loss(case: Case, worse: list[ArmSummary]) -> ArmSummary:
    most = max(map(case.measure.ratio, worse))
    return _simplest(case, [arm for arm in worse if case.measure.ratio(arm) >= most / CLOSE_RATIO])


def _effect_of_load(case: Case, arms: list[ArmSummary]) -> list[str]:
    """Describes the largest clear change. A load is never advised."""
    worse = [arm for arm in arms if case.verdict(arm) in WORSE]
    better = [arm for arm in arms if case.verdict(arm) in BETTER]
    if not worse and not better:
        return []
    arm = _largest_loss(case, worse) if worse else _simplest(case, case.near_the_best(better))
    changed = case.changed_settings(arm)
    before = {key: case.base(arm).point.get(key) for key in changed}
    effect = case.measure.effect(case.measure.ratio(arm))
    return [f"Going from {circumstances(before)} to {circumstances(changed)} {effect}, with {as_baseline(arm)}."]


@dataclass(frozen=True)
class _Series:
    """The uncached tokens of one strategy and setting as the load grows, as multiples of those at the least load."""

    strategy: str
    name: str  # the other swept settings
    ratios: dict[float, float]  # by load, in rising order

    @property
    def collapses_at(self) -> float:
        """Gives infinity where no load that was tried is enough."""
        return next((load for load, ratio in self.ratios.items() if ratio >= COLLAPSE_RATIO), math.inf)


def _series(case: Case, key: str) -> list[_Series]:
    tokens_by_series: dict[tuple[str, str], dict[float, float]] = {}
    for arm in case.finished:
        load, tokens = arm.point.get(key), arm.tokens.uncached_per_conversation
        if isinstance(load, int | float) and tokens:
            others = {other: value for other, value in case.varied_settings(arm).items() if other != key}
            tokens_by_series.setdefault((as_baseline(arm), circumstances(others)), {})[load] = tokens
    found = []
    for (strategy, name), tokens_by_load in tokens_by_series.items():
        least_loaded = tokens_by_load[min(tokens_by_load)]
        ratios = {load: tokens_by_load[load] / least_loaded for load in sorted(tokens_by_load)}
        if len(ratios) > 1:
            found.append(_Series(strategy, name, ratios))
    return found


def reuse_holds(case: Case) -> list[str]:
    """Answers a sweep from one conversation up, in which nothing collapsed. An absent arm or count could hide that."""
    key = "load.concurrency"
    series = _series(case, key)
    is_complete = all(arm.is_ok and arm.tokens.cached_tokens for arm in case.arms)
    if not series or not is_complete or any(min(each.ratios) > 1 for each in series) or _collapse(case):
        return []
    reach = circumstances({key: min(max(each.ratios) for each in series)})
    most = factor(max(ratio for each in series for ratio in each.ratios.values()))
    return [
        f"Reuse of the cache does not collapse up to {reach}.",
        f"The server computes at most {most} times as many tokens as for one conversation at a time.",
    ]


def _collapse(case: Case) -> list[str]:
    """Describes the first strategy whose reuse collapses, and names those for which that comes sooner."""
    for key in PRESSURE_KEYS:
        series = _series(case, key)
        first = next((each for each in series if each.collapses_at < math.inf), None)
        if first is None:
            continue
        own = [each for each in series if each.strategy == first.strategy]
        sentences = _where_it_collapses(key, own)
        if len(own) < len(series):
            sentences[0] = f"with {first.strategy}, {sentences[0]}"
        limits = {each.name: each.collapses_at for each in own}
        sooner = [each.strategy for each in series if each.collapses_at < limits.get(each.name, 0)]
        if sooner:
            sentences.append(f"It collapses sooner with {listed(sooner)}.")
        return list(map(capitalised, sentences))
    return []


def _where_it_collapses(key: str, series: list[_Series]) -> list[str]:
    collapsing = [each for each in series if each.collapses_at < math.inf]
    places: list[str] = []
    for each in collapsing:
        load = f"{each.collapses_at:g}" if places else circumstances({key: each.collapses_at})
        places.append(f"at {load} with {each.name}" if each.name else f"at {load}")
    if len(series) > 1 and len({each.collapses_at for each in series}) == 1:
        places = [f"at {circumstances({key: series[0].collapses_at})}, in all {len(series)} settings"]
    most = max(ratio for each in collapsing for ratio in each.ratios.values())
    sentences = [
        f"reuse of the cache collapses {listed(places)}.",
        f"The server then computes up to {factor(most)} times as many tokens as under the lightest load.",
    ]
    holding = [each for each in series if each not in collapsing]
    if holding:
        reach = circumstances({key: min(max(each.ratios) for each in holding)})
        names = listed(each.name for each in holding)
        sentences.append(f"With {names}, it computes less than {COLLAPSE_RATIO:g} times as many, up to {reach}.")
    return sentences
