"""What a report says. The terminal, Markdown and HTML all show this."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prefixbench.analysis import summary
from prefixbench.analysis.demo import demo_rows
from prefixbench.analysis.regression import Comparison
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.analysis.tables import Run, load
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.misses.findings import Finding, counted, findings
from prefixbench.report import arm_tables
from prefixbench.report.advice import advice
from prefixbench.report.ledger_tables import ledger_table
from prefixbench.report.table import Table
from prefixbench.report.words import DEMO_NOTES, run_notes, run_title


@dataclass
class Report:
    title: str
    rows: list[Json]
    notes: list[str]
    cache_price_ratio: float
    run: Run | None = None
    shows_text: bool = False
    comparison: Comparison | None = None

    @property
    def verdicts(self) -> list[str]:
        if not self.run:
            return advice(self.rows, {})
        arms, servers = self.run.meta["arms"], self.run.meta["servers"]
        return advice(
            self.rows, {name: servers[arm["server"]] for name, arm in arms.items() if arm["server"] in servers}
        )

    @cached_property
    def tables(self) -> list[Table]:
        rows = self.rows
        tables = [arm_tables.headline(rows), self.comparison and arm_tables.against_earlier(self.comparison)]
        tables += [arm_tables.demo_columns(rows, self.cache_price_ratio)]
        if self.run:
            arms, servers = self.run.meta["arms"], self.run.meta["servers"]
            competing = [row for row in rows if arms[row["arm"]]["load"]["competing"]]
            replicated = [row for row in rows if servers.get(arms[row["arm"]]["server"], {}).get("replicas", 1) > 1]
            tables += [
                ledger_table([row for row in rows if row["new_tokens"] is not None]),
                arm_tables.under_load([row for row in rows if arms[row["arm"]]["load"]["overlapping"]]),
                arm_tables.affinity(
                    competing if self.run.requests.slot.nunique() > 1 and not replicated else [], "slot"
                ),
                arm_tables.affinity(replicated, "replica"),
                arm_tables.compactions(rows),
                arm_tables.background(rows),
                arm_tables.retention(rows),
            ]
        return [table for table in tables if table]

    @cached_property
    def findings(self) -> list[Finding]:
        if not self.run:
            return []
        entries = counted(entry for entries in self.run.entries.values() for entry in entries)
        return findings(entries, self.run.excerpts if self.shows_text else {})


def run_report(
    run: Run,
    cache_price_ratio: float = summary.CACHE_PRICE_RATIO,
    prices: tuple[float, ...] = (),
    text: bool | None = None,
) -> Report:
    """Unless `text` says otherwise, only generated prompts are quoted."""
    rows = summary.by_arm(run, cache_price_ratio, Prices(*prices))
    private = any(arm["private"] for arm in run.meta["arms"].values())
    return Report(
        run_title(run), rows, run_notes(run, rows), cache_price_ratio, run, not private if text is None else text
    )


def reports(
    paths: list[Path], cache_price_ratio: float, prices: tuple[float, ...] = (), text: bool | None = None
) -> list[Report]:
    """One for each run folder, and one for all the demo's files together."""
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
        found[1].comparison = Comparison.of(found[0].run, found[0].rows, found[1].run, found[1].rows)
    if demo_files:
        rows = demo_rows(demo_files, cache_price_ratio)
        found.append(Report("Results of the KV cache demo", rows, DEMO_NOTES, cache_price_ratio))
    return found
