"""Says whether the user's own agent still solves its tasks. That comes before any saving."""

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import Verdict
from prefixbench.core.errors import several
from prefixbench.report.case import Case
from prefixbench.report.phrases import capitalised, listed
from prefixbench.report.strategy_advice import as_baseline


def task_advice(case: Case) -> list[str]:
    arms = [arm for arm in case.finished if arm.task_results.tasks]
    if not arms:
        return []
    if not any(arm.task_results.tasks_solved for arm in arms):
        return ["The agent solved no task in any arm, so this run cannot show which strategy is safe."]
    losing = [arm for arm in arms if case.verdict(arm) == Verdict.SOLVES_FEWER]
    sentences = [_loss(case, arm) for arm in losing]
    by_count: dict[str, list[str]] = {}
    for arm in arms:
        if arm not in losing:
            by_count.setdefault(_solved(arm), []).append(arm.arm)
    counts = [f"{solved} with {listed(names)}" for solved, names in by_count.items()]
    return [*sentences, f"The agent solves {'; '.join(counts)}."]


def _loss(case: Case, arm: ArmSummary) -> str:
    base = case.base(arm)
    counts = f"{_solved(arm)}, against {base.task_results.tasks_solved} with {as_baseline(base)}"
    return capitalised(f"with {arm.arm}, the agent solves only {counts}: it loses {listed(arm.comparison.tasks_lost)}.")


def _solved(arm: ArmSummary) -> str:
    return f"{arm.task_results.tasks_solved} of {several(arm.task_results.tasks, 'task')}"
