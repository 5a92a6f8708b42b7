"""The tables on side requests and on what is forgotten."""

from prefixbench.chat import Json
from prefixbench.report.table import Table, cell


def facts_kept(row: Json) -> str:
    if not row.get("facts"):
        return "-"
    return "not measured" if row["facts_in_prompt_pct"] is None else f"{row['facts_in_prompt_pct']:.0f}%"


def compaction_table(rows: list[Json]) -> Table | None:
    columns = {
        "Summary\nprompt": ("summary_prompt_tokens", ",.0f"),
        "Cache%": ("summary_cache_pct", ".1f"),
        "Prefill\n(s)": ("summary_prefill_s", ".3f"),
        "Decode\n(s)": ("summary_decode_s", ".3f"),
        "Turn after\n(s)": ("turn_after_ttft_s", ".3f"),
    }
    body = [
        [row["arm"], row["compaction_paths"], *(cell(row, *column) for column in columns.values())]
        for row in rows
        if row.get("compactions")
    ]
    caption = "Means. Prefill is the summary requests' TTFT, and decode the rest of their time."
    return Table("Compactions", ["Arm", "Paths", *columns], body, caption) if body else None


def retention_table(rows: list[Json]) -> Table | None:
    telling = ("facts_in_archive_pct", "facts_answered_pct", "recoveries", "rereads", "compactions", "eviction_paths")
    if not any(row.get(field) for row in rows for field in telling) or not any(row.get("facts") for row in rows):
        return None
    body = [
        [
            row["arm"],
            facts_kept(row),
            cell(row, "facts_in_prompt_least_pct", ".0%", 100),
            cell(row, "facts_in_archive_pct", ".0%", 100),
            "not measured" if row["facts_answered_pct"] is None else f"{row['facts_answered_pct']:.0f}%",
            cell(row, "recoveries"),
            cell(row, "rereads"),
            cell(row, "cost", ".3g"),
        ]
        for row in rows
        if row["facts"]
    ]
    header = [
        "Arm",
        "Facts in\nprompt",
        "At\nleast",
        "Only in\narchive",
        "Answered",
        "Recov-\neries",
        "Re-\nreads",
        "Cost",
    ]
    caption = (
        "'At least' counts no fact inside a scripted summary. Cost is for the whole arm, at the prices for cached, "
        "uncached and output tokens; a serial turn has one output token."
    )
    return Table("Retention and cost", header, body, caption)
