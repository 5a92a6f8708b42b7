"""What a report says. The terminal, Markdown and HTML all show this."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from prefixbench.analysis import summary
from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.demo import demo_summaries
from prefixbench.analysis.regression import RunComparison, compare_runs
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.analysis.tables import Run, load
from prefixbench.core.errors import UserError
from prefixbench.misses.findings import Finding, counted, findings
from prefixbench.report import arm_tables
from prefixbench.report.advice import answer
from prefixbench.report.case import Case, cases_of
from prefixbench.report.main_table import against_earlier, main_table
from prefixbench.report.measure import Measure
from prefixbench.report.table import Table
from prefixbench.report.words import DEMO_NOTES, run_notes, run_title, terms, topic


@dataclass(frozen=True)
class Answer:
    """What one case of a run found."""

    case: str | None  # None where the run has only one
    topic: str  # its workload and its measure, in words
    sentences: list[str]  # the first is the headline


@dataclass
class Report:
    title: str
    rows: list[ArmSummary]
    notes: list[str]  # the most urgent first
    cache_price_ratio: float
    run: Run | None = None
    shows_text: bool = False
    comparison: RunComparison | None = None

    @property
    def is_simulated(self) -> bool:
        return self.run is not None and self.run.meta["source"] == "simulated"

    @cached_property
    def cases(self) -> list[Case]:
        return cases_of(self.rows, self.run.meta if self.run else None)

    @cached_property
    def answers(self) -> list[Answer]:
        has_several = len(self.cases) > 1
        return [
            Answer(case.name if has_several else None, topic(case, has_several), answer(case)) for case in self.cases
        ]

    @property
    def verdicts(self) -> list[str]:
        """Gives each answer as a paragraph."""
        paragraphs = []
        for each in self.answers:
            labels = ", ".join(filter(None, [each.case, "simulated" if self.is_simulated else None]))
            opening = f"[{labels}] " if labels else ""
            paragraphs.append(opening + " ".join(each.sentences))
        return paragraphs

    @cached_property
    def arms_by_measures(self) -> dict[tuple[Measure, ...], list[ArmSummary]]:
        """Groups the arms by the measures that are shown for them. The first measure decides."""
        groups: dict[tuple[Measure, ...], list[ArmSummary]] = {}
        for case in self.cases:
            groups.setdefault(case.shown_measures, []).extend(case.arms)
        return groups

    @cached_property
    def main_tables(self) -> list[Table]:
        """Gives the tables that the verdicts rest on. What one has explained, the next does not repeat."""
        tables = [main_table(arms, measures) for measures, arms in self.arms_by_measures.items()]
        if self.comparison:
            tables.append(against_earlier([arm for _, arm in self.comparison.pairs]))
        explained: set[str] = set()
        for index, table in enumerate(tables):
            new_meanings = {name: meaning for name, meaning in table.meanings.items() if name not in explained}
            explained |= new_meanings.keys()
            tables[index] = replace(table, meanings=new_meanings)
        return tables

    @cached_property
    def detail_tables(self) -> list[Table]:
        tables: list[Table | None] = [arm_tables.demo_columns(self.rows, self.cache_price_ratio)]
        if self.run:
            tables += _detail_tables(self.run, self.rows)
        return [table for table in tables if table and table.rows]

    @property
    def tables(self) -> list[Table]:
        return self.main_tables + self.detail_tables

    @property
    def terms(self) -> dict[str, str]:
        """Explains the strategies, workloads and settings that the arms' names hold."""
        return terms(self.cases)

    @cached_property
    def findings(self) -> list[Finding]:
        if not self.run:
            return []
        entries = counted(entry for entries in self.run.entries.values() for entry in entries)
        found = findings(entries, self.run.excerpts if self.shows_text else {})
        timed = {arm.arm for case in self.cases if case.has_real_times for arm in case.arms}
        return [each if each["arm"] in timed else {**each, "seconds_lost": None} for each in found]


def _detail_tables(run: Run, arms: list[ArmSummary]) -> list[Table | None]:
    competing, replicated = [], []
    for arm in arms:
        settings = run.meta["arms"][arm.arm]
        server = run.meta["servers"].get(settings["server"])
        if settings["load"]["competing"]:
            competing.append(arm)
        if server and server["replicas"] > 1:
            replicated.append(arm)
    shows_slots = run.requests.slot.nunique() > 1 and not replicated
    return [
        arm_tables.ledger(arms),
        arm_tables.under_load([arm for arm in arms if arm.overlapping]),
        arm_tables.slots(competing) if shows_slots else None,
        arm_tables.replicas(replicated),
        arm_tables.compactions(arms),
        arm_tables.background(arms),
        arm_tables.retention(arms),
    ]


def run_report(
    run: Run,
    cache_price_ratio: float = summary.CACHE_PRICE_RATIO,
    prices: tuple[float, ...] = (),
    text: bool | None = None,
) -> Report:
    """Unless `text` says otherwise, only generated prompts are quoted."""
    rows = summary.by_arm(run, cache_price_ratio, Prices(*prices))
    private = any(arm["private"] for arm in run.meta["arms"].values())
    shows_text = not private if text is None else text
    return Report(run_title(run), rows, run_notes(run, rows), cache_price_ratio, run, shows_text)


def reports(
    paths: list[Path], cache_price_ratio: float, prices: tuple[float, ...] = (), text: bool | None = None
) -> list[Report]:
    """Gives one report for each run folder, and one for all the demo's files together."""
    found, demo_files = [], []
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise UserError(f"{path} does not exist: give a run folder or a result of the demo.")
        if path.name in ("run.json", "requests.jsonl"):
            path = path.parent
        if path.is_file():
            demo_files.append(path)
        elif (path / "run.json").exists():
            found.append(run_report(load(path), cache_price_ratio, prices, text))
        elif files := sorted([*path.glob("result_*.json"), *path.glob("comparison_*.json")]):
            demo_files += files
        else:
            raise UserError(f"{path} has no run.json and no result_*.json: give a run folder.")
    if len(found) == 2 and found[0].run and found[1].run:
        found[1].comparison = compare_runs(found[0].run, found[0].rows, found[1].run, found[1].rows)
    if demo_files:
        rows = demo_summaries(demo_files, cache_price_ratio)
        found.append(Report("Results of the KV cache demo", rows, DEMO_NOTES, cache_price_ratio))
    return found
