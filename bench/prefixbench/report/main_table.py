"""The table under a verdict: what a conversation costs in each arm, and what it forgets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import Verdict
from prefixbench.core.errors import several
from prefixbench.report.columns import Column, arm_table, numbers
from prefixbench.report.measure import Measure
from prefixbench.report.phrases import factor
from prefixbench.report.table import Table

Arms = list[ArmSummary]


def main_table(arms: Arms, measures: Sequence[Measure]) -> Table:
    """Shows these measures. The verdict column judges by the first."""
    judged_by = measures[0]
    columns = _columns(arms, measures, "baseline") + _retention_columns(arms)
    heading = "Verdict\non time" if judged_by is Measure.TIME else "Verdict\non tokens"
    columns.append(_verdict_column(heading, judged_by.shown_verdict))
    baseline = "×2 is twice the baseline, which is the first row."
    if len({arm.baseline for arm in arms}) > 1:
        baseline = "×2 is twice the baseline: a group's first row, or for that row the first with its workload."
    table = arm_table(f"Per conversation, judged by {judged_by.value}", columns, arms, marks_status=False)
    return replace(table, caption=" ".join([baseline, *_marks(arms, measures)]))


def against_earlier(arms: Arms) -> Table:
    measures = list(Measure)
    columns = _columns(arms, measures, "earlier")
    columns.append(_verdict_column("Verdict\non time", Measure.TIME.verdict))
    columns.append(_verdict_column("Verdict\non tokens", Measure.TOKENS.verdict))
    caption = " ".join(_marks(arms, measures))
    return arm_table("This run against the earlier one", columns, arms, caption, marks_status=False)


def _columns(arms: Arms, measures: Sequence[Measure], against: str) -> list[Column]:
    tokens = numbers("Uncached\ntokens", Measure.TOKENS.mean, meaning="prompt tokens that the server had to compute")
    columns = [tokens, Column(f"Against\n{against}", _token_ratio)]
    if Measure.TIME in measures:
        least_wait_s = min((arm.times.wait_s for arm in arms if arm.times.wait_s), default=0)
        spec = ".2f" if least_wait_s >= 1 else ".3f"
        columns.append(numbers("Wait\n(s)", Measure.TIME.mean, spec, "all the time spent waiting for first tokens"))
        columns.append(Column(f"Against\n{against}", _wait_ratio))
    return columns


def _retention_columns(arms: Arms) -> list[Column]:
    """Gives those that some arm has a value for."""
    columns = [
        Column("Tasks\nsolved", tasks_solved, "tasks whose check passed after the agent had ended"),
        Column("Facts\nkept", facts_kept, "details from earlier turns that the last prompts still hold"),
        Column("Text\nkept", text_kept, "the share of all words that they still hold"),
    ]
    return [column for column in columns if any(column.cell(arm) != "-" for arm in arms)]


def _verdict_column(heading: str, verdict: Callable[[ArmSummary], Verdict]) -> Column:
    def cell(arm: ArmSummary) -> str:
        has_count = arm.failed and arm.source != "demo"
        return f"{verdict(arm)} ({several(arm.failed, 'request')})" if has_count else verdict(arm)

    return Column(heading, cell, is_text=True)


def _marks(arms: Arms, measures: Sequence[Measure]) -> list[str]:
    """Explains the brackets and signs that the table holds."""
    sentences = []
    if Measure.TIME in measures and any(arm.comparison.wait and arm.comparison.wait.interval for arm in arms):
        sentences.append("Brackets hold the 95% interval.")
    if any(arm.turns and not arm.is_ok for arm in arms):
        sentences.append("An arm that failed or did not finish shows only a part of its cost.")
    if any(map(_tokens_could_be_chance, arms)):
        sentences.append("A ratio with ? could be chance.")
    if any(arm.retention.facts and arm.retention.facts_in_prompt_pct is None for arm in arms):
        sentences.append("With ≥, a real summary might hold more.")
    return sentences


def tasks_solved(arm: ArmSummary) -> str:
    results = arm.task_results
    return f"{results.tasks_solved:,}/{results.tasks:,}" if results.tasks else "-"


def facts_kept(arm: ArmSummary) -> str:
    kept = arm.retention
    if not kept.facts:
        return "-"
    least = "≥" if kept.facts_in_prompt_pct is None else ""
    return f"{least}{kept.facts_in_prompt:,}/{kept.facts:,}"


def text_kept(arm: ArmSummary) -> str:
    """Rounds down, so that 100% means all of it."""
    share = arm.retention.text_kept_pct
    return "-" if share is None else f"{math.floor(share)}%"


def _tokens_could_be_chance(arm: ArmSummary) -> bool:
    return arm.comparison.uncached is not None and arm.comparison.token_verdict in (Verdict.UNCLEAR, Verdict.TOO_FEW)


def _token_ratio(arm: ArmSummary) -> str:
    change = arm.comparison.uncached
    if change is None:
        return ""
    return f"×{factor(change.ratio)}{'?' if _tokens_could_be_chance(arm) else ''}"


def _wait_ratio(arm: ArmSummary) -> str:
    change = arm.comparison.wait
    if change is None:
        return ""
    if change.interval is None:
        return f"×{factor(change.ratio)}"
    return f"×{factor(change.ratio)} ({factor(change.interval.low)}–{factor(change.interval.high)})"
