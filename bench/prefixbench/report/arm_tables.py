"""The tables with a row for each arm. One that has nothing to say is None."""

import math
from dataclasses import replace

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.analysis.verdict import Verdict
from prefixbench.report.columns import Column, arm_table, numbers
from prefixbench.report.ledger_tables import ledger_table
from prefixbench.report.table import Table

Arms = list[ArmSummary]
CACHE_PCT = numbers("Cache%", lambda arm: arm.tokens.cache_pct, ".1f")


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


def _factor(ratio: float) -> str:
    if ratio > 99:
        return ">99"
    return f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def _tokens_could_be_chance(arm: ArmSummary) -> bool:
    return arm.comparison.uncached is not None and arm.comparison.token_verdict in (Verdict.UNCLEAR, Verdict.TOO_FEW)


def _token_ratio(arm: ArmSummary) -> str:
    change = arm.comparison.uncached
    if change is None:
        return ""
    return f"×{_factor(change.ratio)}{'?' if _tokens_could_be_chance(arm) else ''}"


def _wait_ratio(arm: ArmSummary) -> str:
    change = arm.comparison.wait
    if change is None:
        return ""
    if change.interval is None:
        return f"×{_factor(change.ratio)}"
    return f"×{_factor(change.ratio)} ({_factor(change.interval.low)}–{_factor(change.interval.high)})"


def _verdict(arm: ArmSummary) -> str:
    verdict = arm.comparison.verdict
    return f"{verdict} ({arm.failed})" if arm.failed and arm.source != "demo" else verdict


def headline(arms: Arms, title: str = "Per conversation", against: str = "baseline") -> Table:
    least_wait_s = min((arm.times.wait_s for arm in arms if arm.times.wait_s), default=0)
    columns = [
        numbers("Uncached\ntokens", lambda arm: arm.tokens.uncached_per_conversation),
        Column(f"Against\n{against}", _token_ratio),
        numbers("Wait\n(s)", lambda arm: arm.times.wait_s, ".2f" if least_wait_s >= 1 else ".3f"),
        Column(f"Against\n{against}", _wait_ratio),
        Column("Facts\nkept", facts_kept),
        Column("Text\nkept", text_kept),
        Column("Verdict", _verdict, is_text=True),
    ]
    caption = []
    units = dict.fromkeys(arm.comparison.unit for arm in arms if arm.comparison.wait and arm.comparison.wait.interval)
    if units:
        caption.append(f"In brackets: 95% intervals that hold for all arms at once, paired by {' or '.join(units)}.")
    if any(map(_tokens_could_be_chance, arms)):
        caption.append("A ratio with ? could be chance.")
    return arm_table(title, columns, arms, " ".join(caption), marks_status=False)


def demo_columns(arms: Arms, cache_price_ratio: float) -> Table:
    columns = [
        numbers("Iters", lambda arm: arm.turns),
        numbers("1st\nTTFT", lambda arm: arm.times.first_ttft_s, ".3f"),
        numbers("Avg\nTTFT", lambda arm: arm.times.mean_ttft_s, ".3f"),
        numbers("Total\n(s)", lambda arm: arm.times.total_s, ".3f"),
        numbers("Prompt", lambda arm: arm.tokens.prompt_tokens),
        numbers("Cached", lambda arm: arm.tokens.cached_tokens),
        numbers("Hit%", lambda arm: arm.tokens.hit_pct, ".1f"),
        CACHE_PCT,
        numbers("Bill.Tok", lambda arm: arm.tokens.billable_tokens),
        numbers("Save%", lambda arm: arm.tokens.save_pct, ".1f"),
    ]
    caption = (
        f"Hit% counts any cached token, so it ranks nothing. Bill.Tok prices a cached token at {cache_price_ratio:g}."
    )
    return arm_table("Whole arm", columns, arms, caption)


def ledger(arms: Arms) -> Table:
    arms = [arm for arm in arms if arm.ledger.new_tokens is not None]
    named = arm_table("", [], arms)
    table = ledger_table([row[0] for row in named.rows], [arm.fields() for arm in arms])
    return replace(table, groups=named.groups)


def under_load(arms: Arms) -> Table:
    columns = [
        numbers("TTFT\np50 (s)", lambda arm: arm.load.ttft_p50_s, ".3f"),
        numbers("TTFT\np90 (s)", lambda arm: arm.load.ttft_p90_s, ".3f"),
        numbers("TTFT\np99 (s)", lambda arm: arm.load.ttft_p99_s, ".3f"),
        numbers("Target\n(s)", lambda arm: arm.load.ttft_target_s, "g"),
        numbers("Within\ntarget%", lambda arm: arm.load.within_target_pct, ".1f"),
        numbers("Turns\nper s", lambda arm: arm.load.turns_per_s, ".2f"),
        numbers("Output\ntokens/s", lambda arm: arm.load.output_tokens_per_s),
        numbers("Late\np99 (s)", lambda arm: arm.load.late_p99_s, ".3f"),
    ]
    return arm_table("Under load", columns, arms, "A turn is within the target if its TTFT and lateness together are.")


def slots(arms: Arms) -> Table:
    columns = [
        numbers("Affinity%", lambda arm: arm.affinity.slot_affinity_pct, ".1f"),
        numbers("Switches", lambda arm: arm.affinity.slot_switches),
        CACHE_PCT,
    ]
    caption = "Affinity is the share of later turns on the slot of the turn before. That does not prove a hit."
    return arm_table("Slots", columns, arms, caption)


def replicas(arms: Arms) -> Table:
    columns = [
        numbers("Affinity%", lambda arm: arm.affinity.replica_affinity_pct, ".1f"),
        numbers("Switches", lambda arm: arm.affinity.replica_switches),
        numbers("On the\nbusiest%", lambda arm: arm.load.busiest_replica_pct),
        CACHE_PCT,
    ]
    caption = "Affinity is the share of later turns on the replica of the turn before. That does not prove a hit."
    return arm_table("Replicas", columns, arms, caption)


def compactions(arms: Arms) -> Table:
    columns = [
        Column("Paths", lambda arm: arm.side_work.compaction_paths or "-", is_text=True),
        numbers("Summary\nprompt", lambda arm: arm.side_work.summary_prompt_tokens),
        numbers("Cache%", lambda arm: arm.side_work.summary_cache_pct, ".1f"),
        numbers("Prefill\n(s)", lambda arm: arm.side_work.summary_prefill_s, ".3f"),
        numbers("Decode\n(s)", lambda arm: arm.side_work.summary_decode_s, ".3f"),
        numbers("Turn after\n(s)", lambda arm: arm.side_work.turn_after_ttft_s, ".3f"),
    ]
    caption = "Means. Prefill is the summary requests' TTFT, and decode the rest of their time."
    return arm_table("Compactions", columns, [arm for arm in arms if arm.side_work.compactions], caption)


def background(arms: Arms) -> Table | None:
    if not any(arm.side_work.background_requests for arm in arms):
        return None
    columns = [
        numbers("Worst\nstall (s)", lambda arm: arm.times.worst_stall_s, ".3f"),
        numbers("Requests\nin pauses", lambda arm: arm.side_work.background_requests),
        numbers("Abandoned", lambda arm: arm.side_work.abandoned_requests),
        numbers("Their\nprefill", lambda arm: arm.side_work.background_tokens),
        numbers("Their\ntime (s)", lambda arm: arm.side_work.background_s, ".2f"),
    ]
    caption = "The worst stall is a conversation's longest wait for one turn. The rest are sums over the arm."
    return arm_table("Stalls and background work", columns, arms, caption)


def _moves_text(arm: ArmSummary) -> bool:
    """Says whether the arm took text out of its prompts, or was asked about that text."""
    kept, work = arm.retention, arm.side_work
    looked_up = work.recoveries or work.rereads
    return bool(
        kept.facts_in_archive_pct or kept.facts_answered_pct or looked_up or work.compactions or work.eviction_paths
    )


def _share(pct: float | None) -> str:
    return "-" if pct is None else f"{pct:.0f}%"


def retention(arms: Arms) -> Table | None:
    if not any(map(_moves_text, arms)):
        return None
    columns = [
        Column("Facts in\nprompt", facts_kept),
        Column("Only in\narchive", lambda arm: _share(arm.retention.facts_in_archive_pct)),
        Column("Answered", lambda arm: _share(arm.retention.facts_answered_pct)),
        numbers("Recoveries", lambda arm: arm.side_work.recoveries),
        numbers("Rereads", lambda arm: arm.side_work.rereads),
        numbers("Cache% by\nrequest", lambda arm: arm.tokens.request_cache_pct, ".1f"),
        numbers("Cost", lambda arm: arm.cost, ".3g"),
    ]
    caption = (
        "With ≥, a scripted summary might hold more. Cost is for the whole arm, at the prices for cached, "
        "uncached and output tokens; a serial turn has one output token."
    )
    return arm_table("Retention and cost", columns, [arm for arm in arms if arm.retention.facts], caption)
