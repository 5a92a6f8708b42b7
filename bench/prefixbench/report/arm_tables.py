"""The detailed tables, with a row for each arm. One that has nothing to say is None."""

from dataclasses import replace

from prefixbench.analysis.arm_summary import ArmSummary
from prefixbench.report.columns import Column, arm_table, numbers, shares
from prefixbench.report.ledger_tables import ledger_table
from prefixbench.report.main_table import facts_kept
from prefixbench.report.table import Table

Arms = list[ArmSummary]
CACHE_PCT = shares("Cache%", lambda arm: arm.tokens.cache_pct, "the share of prompt tokens that came from the cache")


def demo_columns(arms: Arms, cache_price_ratio: float) -> Table:
    columns = [
        numbers("Iters", lambda arm: arm.turns, meaning="turns"),
        numbers(
            "1st\nTTFT",
            lambda arm: arm.times.first_ttft_s,
            ".3f",
            meaning="the first turn's time to first token, in seconds",
        ),
        numbers("Avg\nTTFT", lambda arm: arm.times.mean_ttft_s, ".3f", meaning="the mean over all turns"),
        numbers("Total\n(s)", lambda arm: arm.times.total_s, ".3f", meaning="the time of all requests"),
        numbers("Prompt", lambda arm: arm.tokens.prompt_tokens, meaning="tokens sent"),
        numbers("Cached", lambda arm: arm.tokens.cached_tokens, meaning="those that came from the cache"),
        shares("Hit%", lambda arm: arm.tokens.hit_pct, "requests with any cached token at all, which ranks nothing"),
        CACHE_PCT,
        numbers("Bill.Tok", lambda arm: arm.tokens.billable_tokens, meaning="tokens to pay for"),
        shares("Save%", lambda arm: arm.tokens.save_pct, "what the cache takes off that bill"),
    ]
    caption = f"Counts are sums over the arm. A cached token is priced at {cache_price_ratio:g} of an uncached one."
    return arm_table("Whole arm", columns, arms, caption)


def ledger(arms: Arms) -> Table:
    arms = [arm for arm in arms if arm.ledger.new_tokens is not None]
    named = arm_table("", [], arms)
    table = ledger_table([row[0] for row in named.rows], [arm.fields() for arm in arms])
    return replace(table, groups=named.groups)


def under_load(arms: Arms) -> Table:
    columns = [
        numbers(
            "TTFT\np50 (s)",
            lambda arm: arm.load.ttft_p50_s,
            ".3f",
            meaning="the time to first token that half of the turns stay under; p90 and p99 are for 90% and 99%",
        ),
        numbers("TTFT\np90 (s)", lambda arm: arm.load.ttft_p90_s, ".3f"),
        numbers("TTFT\np99 (s)", lambda arm: arm.load.ttft_p99_s, ".3f"),
        numbers("Target\n(s)", lambda arm: arm.load.ttft_target_s, "g"),
        shares("Within\ntarget%", lambda arm: arm.load.within_target_pct, "turns whose whole wait met the target"),
        numbers("Turns\nper s", lambda arm: arm.load.turns_per_s, ".2f", meaning="turns finished each second"),
        numbers("Output\ntokens/s", lambda arm: arm.load.output_tokens_per_s, meaning="tokens generated each second"),
        numbers(
            "Late\np99 (s)",
            lambda arm: arm.load.late_p99_s,
            ".3f",
            meaning="how long after its due time a turn began, at the 99th percentile",
        ),
    ]
    return arm_table("Under load", columns, arms)


def slots(arms: Arms) -> Table:
    columns = [
        shares(
            "Affinity%",
            lambda arm: arm.affinity.slot_affinity_pct,
            "later turns that did not switch, which does not prove a hit",
        ),
        numbers(
            "Switches",
            lambda arm: arm.affinity.slot_switches,
            meaning="turns that were served elsewhere than the turn before",
        ),
        CACHE_PCT,
    ]
    caption = "A slot is one of llama.cpp's places for a cached conversation."
    return arm_table("Slots", columns, arms, caption)


def replicas(arms: Arms) -> Table:
    columns = [
        shares(
            "Affinity%",
            lambda arm: arm.affinity.replica_affinity_pct,
            "later turns that did not switch, which does not prove a hit",
        ),
        numbers(
            "Switches",
            lambda arm: arm.affinity.replica_switches,
            meaning="turns that were served elsewhere than the turn before",
        ),
        shares("On the\nbusiest%", lambda arm: arm.load.busiest_replica_pct, "turns served by the busiest replica"),
        CACHE_PCT,
    ]
    caption = "A replica is one copy of the server, with a cache of its own."
    return arm_table("Replicas", columns, arms, caption)


def compactions(arms: Arms) -> Table:
    columns = [
        Column("Paths", lambda arm: arm.side_work.compaction_paths or "-", "how the summaries were made", is_text=True),
        numbers(
            "Summary\nprompt",
            lambda arm: arm.side_work.summary_prompt_tokens,
            meaning="tokens in the request for a summary",
        ),
        shares(
            "Cache%", lambda arm: arm.side_work.summary_cache_pct, "the share of prompt tokens that came from the cache"
        ),
        numbers("Prefill\n(s)", lambda arm: arm.side_work.summary_prefill_s, ".3f", meaning="its time to first token"),
        numbers(
            "Decode\n(s)", lambda arm: arm.side_work.summary_decode_s, ".3f", meaning="the time to write the summary"
        ),
        numbers(
            "Turn after\n(s)",
            lambda arm: arm.side_work.turn_after_ttft_s,
            ".3f",
            meaning="the next turn's time to first token",
        ),
    ]
    caption = "A compaction shortens the history. The numbers are means for one."
    return arm_table("Compactions", columns, [arm for arm in arms if arm.side_work.compactions], caption)


def background(arms: Arms) -> Table | None:
    if not any(arm.side_work.background_requests for arm in arms):
        return None
    columns = [
        numbers(
            "Worst\nstall (s)",
            lambda arm: arm.times.worst_stall_s,
            ".3f",
            meaning="a conversation's longest wait for one turn",
        ),
        numbers(
            "Requests\nin pauses",
            lambda arm: arm.side_work.background_requests,
            meaning="those that the strategy sent between turns",
        ),
        numbers(
            "Abandoned",
            lambda arm: arm.side_work.abandoned_requests,
            meaning="those closed because the next turn was due",
        ),
        numbers("Their\nprefill", lambda arm: arm.side_work.background_tokens, meaning="their uncached tokens"),
        numbers(
            "Their\ntime (s)",
            lambda arm: arm.side_work.background_s,
            ".2f",
            meaning="how long they kept the server busy",
        ),
    ]
    caption = "All but the worst stall are sums over the arm."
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
        Column("Facts in\nprompt", facts_kept, "details that the last prompts still hold"),
        Column(
            "Only in\narchive",
            lambda arm: _share(arm.retention.facts_in_archive_pct),
            "facts that the strategy stored away",
        ),
        Column(
            "Answered", lambda arm: _share(arm.retention.facts_answered_pct), "facts that the model gave when asked"
        ),
        numbers("Recoveries", lambda arm: arm.side_work.recoveries, meaning="lost details fetched from the archive"),
        numbers("Rereads", lambda arm: arm.side_work.rereads, meaning="lost details fetched by calling the tool again"),
        shares(
            "Cache% by\nrequest", lambda arm: arm.tokens.request_cache_pct, "the mean of each request's cached share"
        ),
        numbers(
            "Cost",
            lambda arm: arm.cost,
            ".3g",
            meaning="of the whole arm, at the prices for cached, uncached and output tokens",
        ),
    ]
    caption = "With ≥, a real summary might hold more. Where turns do not overlap, each has one output token."
    return arm_table("Retention and cost", columns, [arm for arm in arms if arm.retention.facts], caption)
