"""What a report says. The terminal, Markdown and HTML all show this."""

from dataclasses import dataclass
from pathlib import Path

from prefixbench.analysis import summary
from prefixbench.analysis.demo import demo_rows
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.analysis.tables import Run, load
from prefixbench.chat import Json
from prefixbench.errors import UserError
from prefixbench.report.strategy_tables import compaction_table, facts_kept, retention_table
from prefixbench.report.table import Table, cell
from prefixbench.report.words import DEMO_NOTES, run_notes, run_title, verdict


@dataclass
class Report:
    title: str
    rows: list[Json]
    notes: list[str]
    cache_price_ratio: float
    run: Run | None = None

    @property
    def verdict(self) -> str:
        return verdict(self.rows)

    @property
    def tables(self) -> list[Table]:
        tables = [_headline(self.rows), _demo_columns(self.rows, self.cache_price_ratio), _affinity(self)]
        tables += [compaction_table(self.rows), retention_table(self.rows)]
        return [table for table in tables if table]


def run_report(
    run: Run, cache_price_ratio: float = summary.CACHE_PRICE_RATIO, prices: tuple[float, ...] = ()
) -> Report:
    rows = summary.by_arm(run, cache_price_ratio, Prices(*prices))
    return Report(run_title(run), rows, run_notes(run, rows), cache_price_ratio, run)


def reports(paths: list[Path], cache_price_ratio: float, prices: tuple[float, ...] = ()) -> list[Report]:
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
            found.append(run_report(load(path), cache_price_ratio, prices))
        elif files := sorted([*path.glob("result_*.json"), *path.glob("comparison_*.json")]):
            demo_files += files
        else:
            raise UserError(f"{path} has no run.json and no result_*.json: give a run folder.")
    if demo_files:
        rows = demo_rows(demo_files, cache_price_ratio)
        found.append(Report("Results of the KV cache demo", rows, DEMO_NOTES, cache_price_ratio))
    return found


def _name(row: Json) -> str:
    return str(row["arm"] if row["status"] == "ok" else f"{row['arm']} ({row['status']})")


def _seconds_spec(rows: list[Json]) -> str:
    return ".2f" if min((row["wait_s"] for row in rows if row["wait_s"]), default=0) >= 1 else ".3f"


def _change(row: Json, measure: str, spec: str) -> str:
    change, high = row.get(f"{measure}_change"), row.get(f"{measure}_change_high")
    if change is None:
        return ""
    return f"{change:+{spec}}" + ("" if high is None else f" ±{high - change:{spec}}")


def _headline(rows: list[Json]) -> Table:
    spec = _seconds_spec(rows)
    body = [
        [
            row["arm"],
            cell(row, "uncached_per_conversation"),
            _change(row, "uncached", ",.0f"),
            cell(row, "wait_s", spec),
            _change(row, "wait_s", spec),
            facts_kept(row),
            f"{row['verdict']} ({row['failed']})" if row["failed"] and row["source"] != "demo" else row["verdict"],
        ]
        for row in rows
    ]
    header = ["Arm", "Uncached\ntokens", "Against\nbaseline", "Wait (s)", "Against\nbaseline", "Facts\nkept", "Verdict"]
    units = " or ".join(dict.fromkeys(row["unit"] for row in rows if "unit" in row))
    return Table(
        "Per conversation", header, body, units and f"± is the 95% interval of the difference, paired by {units}."
    )


def _demo_columns(rows: list[Json], cache_price_ratio: float) -> Table:
    columns = {
        "Iters": ("turns", ",d"),
        "1st\nTTFT": ("first_ttft_s", ".3f"),
        "Avg\nTTFT": ("mean_ttft_s", ".3f"),
        "Total\n(s)": ("total_s", ".3f"),
        "Prompt": ("prompt_tokens", ",d"),
        "Cached": ("cached_tokens", ",d"),
        "Hit%": ("hit_pct", ".1f"),
        "Cache%": ("cache_pct", ".1f"),
        "Bill.Tok": ("billable_tokens", ",.0f"),
        "Save%": ("save_pct", ".1f"),
    }
    body = [[_name(row), *(cell(row, *column) for column in columns.values())] for row in rows]
    caption = (
        f"Hit% counts any cached token, so it ranks nothing. Bill.Tok prices a cached token at {cache_price_ratio:g}."
    )
    return Table("Whole arm", ["Arm", *columns], body, caption)


def _affinity(report: Report) -> Table | None:
    if not report.run or report.run.requests.slot.nunique() < 2:
        return None
    body = [
        [_name(row), cell(row, "slot_affinity_pct", ".1f"), cell(row, "slot_switches"), cell(row, "cache_pct", ".1f")]
        for row in report.rows
    ]
    caption = "Affinity is the share of later turns on the slot of the turn before. The same slot does not prove a hit."
    return Table("Slots", ["Arm", "Affinity%", "Switches", "Cache%"], body, caption)
