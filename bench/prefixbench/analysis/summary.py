"""From requests to one row for each conversation, and for each arm."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from prefixbench.analysis import strategy_costs
from prefixbench.analysis.comparison import Side, baseline_of, compare
from prefixbench.analysis.numbers import mean, number, percent, quantile, total
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.core.messages import Json
from prefixbench.misses.findings import counted, totals
from prefixbench.results.ledger_lines import PARTS, Entry

if TYPE_CHECKING:
    from prefixbench.analysis.tables import Run

CACHE_PRICE_RATIO = 0.1
CONVERSATION = ["arm", "repeat", "conversation"]
_SUMMED = ["prompt_tokens", "cached_tokens", "credit_tokens", "uncached_tokens", "output_tokens", "wait_s", "total_s"]


def timed(requests: pd.DataFrame) -> pd.DataFrame:
    """The requests that succeeded, without fact questions and side traffic."""
    return requests[~requests.kind.isin(["probe", "side"]) & (requests.status == "ok")]


def stalls(requests: pd.DataFrame) -> "pd.Series[Any]":
    """Each turn's whole wait."""
    return requests.groupby([*CONVERSATION, "turn"], sort=False).wait_s.sum(skipna=False)


def by_conversation(requests: pd.DataFrame) -> pd.DataFrame:
    requests = timed(requests)
    frame = requests.groupby(CONVERSATION, sort=False)[_SUMMED].sum(skipna=False)
    frame["round"] = requests.groupby(CONVERSATION)["round"].first()
    frame["worst_stall_s"] = stalls(requests).groupby(CONVERSATION).max(skipna=False)
    turns = requests[requests.kind == "turn"]
    keys = [turns[key] for key in CONVERSATION]
    frame["turns"] = turns.groupby(CONVERSATION).size()
    later = turns.groupby(CONVERSATION).cumcount() > 0
    for place in ("slot", "replica"):
        moved = (turns[place] != turns[place].groupby(keys).shift()).where(later, False).astype("Int64")
        known = turns[place].notna().groupby(keys).all()
        frame[f"{place}_switches"] = moved.groupby(keys).sum().where(known)
        frame[f"{place}_affinity_pct"] = 100 - 100 * frame[f"{place}_switches"] / (frame.turns - 1).where(
            frame.turns > 1
        )
    return frame.reset_index()


def token_fields(prompt: int | None, cached: int | None, cache_price_ratio: float) -> Json:
    uncached = billable = saved = None
    if prompt is not None and cached is not None:
        uncached = max(0, prompt - cached)
        billable = uncached + cache_price_ratio * (prompt - uncached)
        saved = prompt - billable
    return {
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "uncached_tokens": uncached,
        "cache_pct": percent(cached, prompt),
        "billable_tokens": billable,
        "save_pct": percent(saved, prompt),
    }


def by_arm(run: "Run", cache_price_ratio: float, prices: Prices) -> list[Json]:
    frames = [run.requests, run.conversations, run.events, run.facts, run.text_kept]
    grouped = [dict(iter(frame.groupby("arm", sort=False))) for frame in frames]
    rows = {}
    for name, arm in run.meta["arms"].items():
        own = [groups.get(name, frame[:0]) for groups, frame in zip(grouped, frames, strict=True)]
        passes = run.passes[run.passes.arm == name]
        errors, failed = list(passes.error.dropna()), int((own[0].status == "error").sum())
        ended = passes.repeat.nunique() == run.meta["config"]["repeats"]
        status = "failed" if errors or failed else passes.status.iloc[0] if ended else "incomplete"
        damage = [problem for (damaged, _), problem in run.damage.items() if damaged == name]
        if damage:
            status, errors = "damaged", damage
        if damage or passes.contaminated.any():
            own = [frame[:0] for frame in own]
        requests, conversations, events, facts, text_kept = timed(own[0]), *own[1:]
        row = rows[name] = {
            "arm": name,
            "strategy": arm["strategy"],
            "label": arm["label"],
            "group": name.replace(arm["label"], "", 1).replace("/ ", " ").strip(" /") if arm["point"] else "",
            "source": run.meta["source"],
            "scripted": strategy_costs.scripted(events),
            "status": status,
            "failed": failed,
            "error": errors[0] if errors else None,
            **_measures(requests, conversations, cache_price_ratio),
            **_under_load(requests, passes, arm["load"]["ttft_target_s"]),
            **_ledger(run.entries.get(name, []), len(requests)),
            **strategy_costs.compactions(requests, events),
            **strategy_costs.retention(facts, text_kept),
            "overlapping": arm["load"]["overlapping"],
            "cold": next(iter(passes.cold.dropna()), None),
            "counters_agree": number(passes.counters_agree.min(skipna=False)),
            **arm["point"],
        }
        row["cost"] = prices.of(row)
    sides = {name: Side(run, row) for name, row in rows.items()}
    baselines = {name: baseline_of(run.meta, name) for name in rows}
    compared = compare([(sides[name], sides[baselines[name]]) for name in rows])
    return [
        row | {"baseline": baselines[name]} | fields for (name, row), fields in zip(rows.items(), compared, strict=True)
    ]


def _measures(requests: pd.DataFrame, conversations: pd.DataFrame, cache_price_ratio: float) -> Json:
    turns = requests[requests.kind == "turn"]
    cached_tokens = requests.cached_tokens + requests.credit_tokens
    later_turns = total(conversations.turns - 1)
    affinity: Json = {}
    for place in ("slot", "replica"):
        switches = total(conversations[f"{place}_switches"])
        stays = None if switches is None else later_turns - switches
        affinity |= {f"{place}_switches": switches, f"{place}_affinity_pct": percent(stays, later_turns)}
    return {
        "conversations": len(conversations),
        "turns": len(turns),
        "requests": len(requests),
        **token_fields(total(requests.prompt_tokens), total(cached_tokens), cache_price_ratio),
        "credit_tokens": total(requests.credit_tokens),
        "output_tokens": total(requests.output_tokens),
        "hit_pct": percent(total(requests.cached_tokens > 0), len(requests)),
        "request_cache_pct": mean(100 * cached_tokens / requests.prompt_tokens),
        "uncached_per_conversation": mean(conversations.uncached_tokens),
        "wait_s": mean(conversations.wait_s),
        "compute_s": total(requests.compute_s / len(conversations)),
        "worst_stall_s": mean(conversations.worst_stall_s),
        "first_ttft_s": mean(turns.ttft_s[turns.turn == 0]),
        "mean_ttft_s": mean(turns.ttft_s),
        "total_s": total(requests.total_s),
        **affinity,
    }


def _under_load(requests: pd.DataFrame, passes: pd.DataFrame, target_s: float) -> Json:
    turns, waits_s, duration_s = requests[requests.kind == "turn"], stalls(requests), total(passes.duration_s)
    output_tokens, spread = total(requests.output_tokens), turns.replica.value_counts(normalize=True)
    return {
        **{f"ttft_p{rank}_s": quantile(turns.ttft_s, rank / 100) for rank in (50, 90, 99)},
        "ttft_target_s": target_s,
        "within_target_pct": percent(total(waits_s <= target_s), len(waits_s)),
        "turns_per_s": len(turns) / duration_s if duration_s else None,
        "output_tokens_per_s": output_tokens / duration_s if duration_s and output_tokens is not None else None,
        "late_p99_s": quantile(turns.late_s, 0.99),
        "client_lag_s": number(passes.client_lag_s.max()),
        "client_bound": bool(passes.client_bound.any()),
        "busiest_replica_pct": None if turns.replica.isna().any() else number(100 * spread.max()),
    }


def _ledger(entries: list[Entry], requests: int) -> Json:
    """Unknown unless it covers every request."""
    sums = totals(entries := counted(entries))
    fields = (*list(PARTS)[1:], "reusable_tokens", "reply_tokens", "reuse_pct")
    return {field: sums[field] if entries and len(entries) == requests else None for field in fields}
