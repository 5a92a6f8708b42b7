"""Says which strategy to use, where it pays, and what it forgets."""

import math

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import BETTER, WORSE
from prefixbench.core.errors import several
from prefixbench.report.case import Case
from prefixbench.report.glossary import STRATEGIES, circumstances, what_it_does
from prefixbench.report.measure import Measure
from prefixbench.report.phrases import capitalised, factor, listed

MORE_WORK_RATIO = 1.1  # a faster strategy that computes this many more tokens is said to


def strategy_advice(case: Case) -> list[str]:
    """Gives no sentence unless some strategy is clearly better or worse than the first."""
    rivals = [arm for arm in case.rivals if not case.changed_settings(arm)]
    better = case.worth_a_change(rivals)
    worse = [arm for arm in rivals if case.verdict(arm) in WORSE]
    if better:
        best = max(case.near_the_best(better), key=lambda arm: (_facts_pct(arm), -case.measure.ratio(arm)))
        sentences = _recommendation(case, best, [arm for arm in rivals if arm.label == best.label])
        sentences += _quicker_choice(case, best, better)
        sentences += _safer_choice(case, best, better)
        return sentences + _worst(case, [arm for arm in worse if arm.label != best.label])
    if worse:
        return [_choose("Keep", case, case.base(worse[0])), *_worst(case, worse)]
    return []


def subject(arm: ArmSummary) -> str:
    """Names a strategy in plain words, with its label in brackets."""
    parts = arm.strategy.split("+")
    if any(part not in STRATEGIES for part in parts):
        return f"the strategy {arm.label}"
    return f"{' plus '.join(STRATEGIES[part].subject for part in parts)} ({arm.label})"


def as_baseline(arm: ArmSummary) -> str:
    """Names an arm's strategy so that it can follow "with" or "from". The bare name `correct` could not."""
    return {"correct": "plain appending (correct)", "as_recorded": "the agent as it is"}.get(arm.label, arm.label)


def where(case: Case, arm: ArmSummary) -> str:
    """Opens a sentence with the arm's point of the sweep, if there is one."""
    settings = case.varied_settings(arm)
    return f"with {circumstances(settings)}, " if settings else ""


def _choose(verb: str, case: Case, arm: ArmSummary) -> str:
    if case.mends_agent(arm):
        return f"Mend the agent so that it only appends to the prompt ({arm.label})."
    if len({each.strategy for each in case.arms}) == 1:  # only their options differ
        return f"{verb} {arm.label}."
    if arm.strategy == "correct":
        return "Only append to the prompt."
    return f"{verb} {arm.label}, which {what_it_does(arm.strategy)}."


def _recommendation(case: Case, best: ArmSummary, own: list[ArmSummary]) -> list[str]:
    """`own` holds the arms of the best strategy, one for each point of the sweep."""
    base, measure = case.base(best), case.measure
    if all(case.verdict(arm) in BETTER for arm in own):
        sentences = [_choose("Use", case, best)]
        if len(own) > 1:
            sentences.append(f"It pays in all {len(own)} settings that were tried.")
    else:
        sentences = [f"{capitalised(subject(best))} pays {_range_that_pays(case, own)}."]
    gain = f"it {measure.effect_against(measure.ratio(best), as_baseline(base))}: {case.amounts(best)}."
    sentences.append(capitalised(where(case, best) + gain))
    if what_is_kept(best):
        sentences.append(f"Its prompt keeps {what_is_kept(best)}.")
    if measure is Measure.TIME and Measure.TOKENS.ratio(best) > MORE_WORK_RATIO:
        sentences.append(f"In return, it {Measure.TOKENS.effect(Measure.TOKENS.ratio(best))}.")
    losing = [arm for arm in own if case.verdict(arm) in WORSE]
    if losing:
        worst = max(losing, key=measure.ratio)
        sentences.append(f"But {where(case, worst)}it {measure.effect(measure.ratio(worst))}.")
    return sentences


def _range_that_pays(case: Case, own: list[ArmSummary]) -> str:
    """Looks for one swept key whose value alone decides whether the strategy pays."""
    paying = [arm for arm in own if case.verdict(arm) in BETTER]
    for key in case.varied_settings(own[0]):
        good = [arm.point.get(key) for arm in paying]
        others = [arm.point.get(key) for arm in own if arm not in paying]
        if any(value in others for value in good):
            continue
        numbers = [value for value in good if isinstance(value, int | float) and not isinstance(value, bool)]
        other_numbers = [value for value in others if isinstance(value, int | float)]
        if len(numbers) == len(good) and len(other_numbers) == len(others):
            if min(numbers) > max(other_numbers):
                return f"with {circumstances({key: min(numbers)})} or more"
            if max(numbers) < min(other_numbers):
                return f"only up to {circumstances({key: max(numbers)})}"
        return f"with {listed(circumstances({key: value}) for value in good)}"
    return f"in {len(paying)} of the {len(own)} settings that were tried"


def _quicker_choice(case: Case, best: ArmSummary, better: list[ArmSummary]) -> list[str]:
    """Says why the advice is not the table's lowest number."""
    lowest = min(better, key=case.measure.ratio)
    if lowest.label == best.label or not what_is_kept(lowest):
        return []
    return [f"{lowest.label} saves a little more, but keeps only {what_is_kept(lowest)}."]


def _safer_choice(case: Case, best: ArmSummary, better: list[ArmSummary]) -> list[str]:
    """Dropping history wins any contest of speed, so the gain that forgets least is named too."""
    safer = [arm for arm in better if arm.point == best.point and _facts_pct(arm) > _facts_pct(best)]
    if not safer:
        return []
    arm = max(safer, key=lambda arm: (_facts_pct(arm), -case.measure.ratio(arm)))
    effect = case.measure.effect(case.measure.ratio(arm))
    return [f"To forget less: {subject(arm)} {effect}, and keeps {what_is_kept(arm)}."]


def _worst(case: Case, worse: list[ArmSummary]) -> list[str]:
    if not worse:
        return []
    worst = max(worse, key=case.measure.ratio)
    effect = case.measure.effect_against(case.measure.ratio(worst), as_baseline(case.base(worst)))
    sentences = [capitalised(f"{where(case, worst)}{subject(worst)} {effect}.")]
    ratios: dict[str, float] = {}  # the worst of each strategy, and the worst strategy first
    for arm in sorted(worse, key=case.measure.ratio, reverse=True):
        ratios.setdefault(arm.label, case.measure.ratio(arm))
    others = [f"{label} (×{factor(ratio)})" for label, ratio in ratios.items() if label != worst.label]
    if others:
        somewhere = ", each in its worst setting" if case.varied_settings(worst) else ""
        sentences.append(f"Also worse{somewhere}: {listed(others)}.")
    return sentences


def _facts_pct(arm: ArmSummary) -> float:
    return arm.retention.facts_in_prompt_least_pct or 0


def what_is_kept(arm: ArmSummary) -> str:
    """A few facts can stay while most of the text is cut, so both are given."""
    kept, parts = arm.retention, []
    if kept.facts:
        least = "at least " if kept.facts_in_prompt_pct is None else ""
        parts.append(f"{least}{kept.facts_in_prompt:,} of {several(kept.facts, 'fact')}")
    if kept.text_kept_pct is not None:
        parts.append(f"{math.floor(kept.text_kept_pct)}% of the text")
    return " and ".join(parts)
