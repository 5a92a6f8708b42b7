"""The tables with a row for each arm. One that has nothing to say is None."""

import math

from prefixbench.analysis.regression import Comparison
from prefixbench.analysis.verdict import Verdict
from prefixbench.core.messages import Json
from prefixbench.report.table import Table, arm_table, cell

Columns = dict[str, tuple[str, str]]  # heading → field and format


def _table(title: str, columns: Columns, rows: list[Json], caption: str) -> Table | None:
    def cells(row: Json) -> list[str]:
        return [cell(row, *column) for column in columns.values()]

    return arm_table(title, list(columns), rows, cells, caption) if rows else None


def facts_kept(row: Json) -> str:
    if not row.get("facts"):
        return "-"
    least = "≥" if row["facts_in_prompt_pct"] is None else ""
    return f"{least}{row['facts_in_prompt']:,}/{row['facts']:,}"


def text_kept(row: Json) -> str:
    """Rounds down, so that 100% means all of it."""
    return "-" if row.get("text_kept_pct") is None else f"{math.floor(row['text_kept_pct'])}%"


def _factor(ratio: float) -> str:
    return ">99" if ratio > 99 else f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def _token_ratio(row: Json) -> str:
    """Marks a ratio that could be chance."""
    if row.get("uncached_ratio") is None:
        return ""
    is_clear = row["token_verdict"] not in (Verdict.UNCLEAR, Verdict.TOO_FEW)
    return f"×{_factor(row['uncached_ratio'])}{'' if is_clear else '?'}"


def _wait_ratio(row: Json) -> str:
    ratio, low, high = (row.get(f"wait_s_ratio{ending}") for ending in ("", "_low", "_high"))
    if ratio is None:
        return ""
    if low is None or high is None:
        return f"×{_factor(ratio)}"
    return f"×{_factor(ratio)} ({_factor(low)}–{_factor(high)})"


def headline(rows: list[Json], title: str = "Per conversation", against: str = "baseline") -> Table:
    spec = ".2f" if min((row["wait_s"] for row in rows if row["wait_s"]), default=0) >= 1 else ".3f"

    def cells(row: Json) -> list[str]:
        return [
            cell(row, "uncached_per_conversation"),
            _token_ratio(row),
            cell(row, "wait_s", spec),
            _wait_ratio(row),
            facts_kept(row),
            text_kept(row),
            f"{row['verdict']} ({row['failed']})" if row["failed"] and row["source"] != "demo" else row["verdict"],
        ]

    header = ["Uncached\ntokens", f"Against\n{against}", "Wait\n(s)", f"Against\n{against}"]
    header += ["Facts\nkept", "Text\nkept", "Verdict"]
    caption = []
    units = dict.fromkeys(row["unit"] for row in rows if row.get("wait_s_ratio_low") is not None)
    if units:
        caption.append(f"In brackets: 95% intervals that hold for all arms at once, paired by {' or '.join(units)}.")
    if any(_token_ratio(row).endswith("?") for row in rows):
        caption.append("A ratio with ? could be chance.")
    return arm_table(title, header, rows, cells, " ".join(caption))


def against_earlier(comparison: Comparison) -> Table:
    return headline([later for _, later in comparison.pairs], "This run against the earlier one", "earlier")


def demo_columns(rows: list[Json], cache_price_ratio: float) -> Table | None:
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
    caption = (
        f"Hit% counts any cached token, so it ranks nothing. Bill.Tok prices a cached token at {cache_price_ratio:g}."
    )
    return _table("Whole arm", columns, rows, caption)


def under_load(rows: list[Json]) -> Table | None:
    columns = {f"TTFT\np{rank} (s)": (f"ttft_p{rank}_s", ".3f") for rank in (50, 90, 99)}
    columns |= {
        "Target\n(s)": ("ttft_target_s", "g"),
        "Within\ntarget%": ("within_target_pct", ".1f"),
        "Turns\nper s": ("turns_per_s", ".2f"),
        "Output\ntokens/s": ("output_tokens_per_s", ",.0f"),
        "Late\np99 (s)": ("late_p99_s", ".3f"),
    }
    return _table("Under load", columns, rows, "A turn is within the target if its TTFT and lateness together are.")


def affinity(rows: list[Json], place: str) -> Table | None:
    """`place` is slot or replica."""
    columns = {"Affinity%": (f"{place}_affinity_pct", ".1f"), "Switches": (f"{place}_switches", ",d")}
    columns |= {"On the\nbusiest%": ("busiest_replica_pct", ".0f")} if place == "replica" else {}
    caption = f"Affinity is the share of later turns on the {place} of the turn before. That does not prove a hit."
    return _table(f"{place.capitalize()}s", columns | {"Cache%": ("cache_pct", ".1f")}, rows, caption)


def compactions(rows: list[Json]) -> Table | None:
    columns = {
        "Paths": ("compaction_paths", ""),
        "Summary\nprompt": ("summary_prompt_tokens", ",.0f"),
        "Cache%": ("summary_cache_pct", ".1f"),
        "Prefill\n(s)": ("summary_prefill_s", ".3f"),
        "Decode\n(s)": ("summary_decode_s", ".3f"),
        "Turn after\n(s)": ("turn_after_ttft_s", ".3f"),
    }
    caption = "Means. Prefill is the summary requests' TTFT, and decode the rest of their time."
    return _table("Compactions", columns, [row for row in rows if row.get("compactions")], caption)


def background(rows: list[Json]) -> Table | None:
    columns = {
        "Worst\nstall (s)": ("worst_stall_s", ".3f"),
        "Requests\nin pauses": ("background_requests", ",d"),
        "Aban-\ndoned": ("abandoned_requests", ",d"),
        "Their\nprefill": ("background_tokens", ",d"),
        "Their\ntime (s)": ("background_s", ".2f"),
    }
    caption = "The worst stall is a conversation's longest wait for one turn. The rest are sums over the arm."
    return _table(
        "Stalls and background work", columns, rows if any(r.get("background_requests") for r in rows) else [], caption
    )


def retention(rows: list[Json]) -> Table | None:
    telling = ("facts_in_archive_pct", "facts_answered_pct", "recoveries", "rereads", "compactions", "eviction_paths")
    if not any(row.get(field) for row in rows for field in telling) or not any(row.get("facts") for row in rows):
        return None

    def cells(row: Json) -> list[str]:
        return [
            facts_kept(row),
            cell(row, "facts_in_archive_pct", ".0%", 100),
            "-" if row["facts_answered_pct"] is None else f"{row['facts_answered_pct']:.0f}%",
            cell(row, "recoveries"),
            cell(row, "rereads"),
            cell(row, "request_cache_pct", ".1f"),
            cell(row, "cost", ".3g"),
        ]

    header = ["Facts in\nprompt", "Only in\narchive", "An-\nswered", "Recov-\neries", "Re-\nreads"]
    caption = (
        "With ≥, a scripted summary might hold more. Cost is for the whole arm, at the prices for cached, "
        "uncached and output tokens; a serial turn has one output token."
    )
    scored = [row for row in rows if row["facts"]]
    return arm_table("Retention and cost", [*header, "Cache% by\nrequest", "Cost"], scored, cells, caption)
