"""A report's answer in plain words: what to use, and what could not be judged."""

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.stats import LEAST_UNITS
from prefixbench.analysis.verdict import BETTER, COMPARED, WORSE, Verdict
from prefixbench.report.case import MOST_ADVISED_RATIO, Case
from prefixbench.report.glossary import circumstances
from prefixbench.report.measure import Measure
from prefixbench.report.phrases import capitalised, listed
from prefixbench.report.setting_advice import reuse_holds, setting_advice
from prefixbench.report.strategy_advice import as_baseline, strategy_advice, subject, where
from prefixbench.report.task_advice import task_advice
from prefixbench.results.meta import ServerDescription

WHY_NOT_COMPARED = {
    Verdict.NO_BASELINE: "the baseline did not finish",
    Verdict.DIFFERENT_WORK: "the conversations differed",
    Verdict.CLIENT_TOO_SLOW: "prefixbench itself could not keep up",
    Verdict.NO_COUNTS: "the server gave no counts",
}


def answer(case: Case) -> list[str]:
    """Gives the sentences that answer one case. The first is its headline."""
    if not case.finished:
        return ["No arm ran to its end without a failure, so there is no answer."]
    findings = strategy_advice(case) + setting_advice(case) + reuse_holds(case)
    if not case.rivals:
        findings = findings or [_without_rivals(case)]
    undecided = _undecided(case, is_only_finding=not findings)
    left_out = _left_out(case)
    if not findings and any(not arm.is_ok for arm in case.arms):
        undecided, left_out = left_out, undecided  # "no difference" must not be the headline while an arm is absent
    first = [*_cache_warning(case), *task_advice(case)]
    return [*first, *findings, *_older_rules(case), *undecided, *left_out, *_token_findings(case)]


def _cache_is_off(server: ServerDescription) -> bool:
    never_hits = bool(server.get("reports_cached")) and server.get("hits") is False
    return server["caching"] is False or never_hits


def _cache_warning(case: Case) -> list[str]:
    if not case.servers:
        return []
    if all(map(_cache_is_off, case.servers)):
        return ["Prefix caching is off on this server, so every prompt is computed in full: turn it on first."]
    if all(arm.tokens.cached_tokens is None for arm in case.finished):
        return ["The server reports no cached tokens, so it is not known whether its cache works."]
    return []


def _older_rules(case: Case) -> list[str]:
    arms = [arm for arm in case.rivals if case.gains_by_older_rules(arm)]
    if not arms:
        return []
    return [
        f"{_names(case, arms)} seems to save tokens only because this run was measured by older rules, "
        "which charged for replies that a live server holds."
    ]


def _without_rivals(case: Case) -> str:
    arm = case.finished[0]
    if len(case.arms) > 1:
        return "No two arms did the same work, so none are compared."
    if case.measure.mean(arm) is None:
        return "There is only one arm, so nothing is compared."
    amount = case.measure.amount(arm)
    cost = f"you wait {amount}" if case.measure is Measure.TIME else f"the server computes {amount}"
    return f"With {subject(arm)}, {cost} per conversation. There is no other arm to compare."


def _names(case: Case, arms: list[ArmSummary]) -> str:
    """Names a strategy alone where all of its arms are meant."""
    names = []
    for arm in arms:
        is_whole = all(other in arms for other in case.arms if other.label == arm.label)
        names.append(arm.label if is_whole else arm.arm)
    return listed(names)


def _undecided(case: Case, is_only_finding: bool) -> list[str]:
    """Says where a comparison was made and found nothing. Beside other findings, only open questions are named."""
    unclear = [arm for arm in case.rivals if case.verdict(arm) == Verdict.UNCLEAR]
    what = case.measure.value
    strategies = [arm for arm in unclear if not case.changed_settings(arm)]
    if not is_only_finding:
        return [f"No clear difference in {what}: {_names(case, strategies)}."] if strategies else []
    if any(case.verdict(arm) in BETTER and not case.gains_by_older_rules(arm) for arm in case.rivals):
        return [f"Nothing that was compared clearly saves more than {1 - MOST_ADVISED_RATIO:.0%} of the {what}."]
    if unclear:
        baseline = as_baseline(case.base(strategies[0])) if strategies else case.base(unclear[0]).arm
        return [f"In {what}, this run cannot tell {_names(case, strategies or unclear)} from {baseline}."]
    same = [arm for arm in case.rivals if case.verdict(arm) == Verdict.SAME_TOKENS]
    if same:
        return [f"The server computes as many tokens for {_names(case, same)} as for {case.base(same[0]).arm}."]
    return []


def _left_out(case: Case) -> list[str]:
    """No arm may pass for harmless because it was not compared."""
    by_reason: dict[Verdict, list[ArmSummary]] = {}
    for arm in case.rivals:
        if case.verdict(arm) not in (*COMPARED, Verdict.SOLVES_FEWER):
            by_reason.setdefault(case.verdict(arm), []).append(arm)
    sentences = []
    for reason, arms in by_reason.items():
        names = _names(case, arms)
        if reason == Verdict.NEVER_ACTED:
            sentences.append(f"{names} never acted on this workload, so this run does not test that.")
        elif reason == Verdict.FAILED:
            sentences.append(f"{names} failed, and so cannot be compared.")
        elif reason == Verdict.TOO_FEW:
            unit = arms[0].comparison.unit
            sentences.append(f"There are too few {unit}s to compare {names}: at least {LEAST_UNITS} are needed.")
        else:
            sentences.append(f"Not compared: {names} ({WHY_NOT_COMPARED.get(reason, reason)}).")
    return sentences


def _token_findings(case: Case) -> list[str]:
    """Names the largest saving and the largest loss of tokens that the times were too noisy to show."""
    if case.measure is not Measure.TIME:
        return []
    tokens = Measure.TOKENS
    unseen = [arm for arm in case.rivals if case.verdict(arm) not in (*BETTER, *WORSE, Verdict.SOLVES_FEWER)]
    unseen = [arm for arm in unseen if not case.gains_by_older_rules(arm)]
    fewer = [arm for arm in unseen if tokens.verdict(arm) in BETTER and tokens.ratio(arm) <= MOST_ADVISED_RATIO]
    more = [arm for arm in unseen if tokens.verdict(arm) in WORSE]
    extremes = [min(fewer, key=tokens.ratio, default=None), max(more, key=tokens.ratio, default=None)]
    sentences: list[str] = []
    for arm in filter(None, extremes):
        changed = case.changed_settings(arm)
        cause = f"going to {circumstances(changed)}" if changed else where(case, arm) + subject(arm)
        sentence = f"{cause} {tokens.effect(tokens.ratio(arm))}."
        sentences.append(capitalised(sentence) if sentences else f"Token counts are clearer: {sentence}")
    return sentences
