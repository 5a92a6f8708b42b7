"""From requests to one row for each conversation, and for each arm."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from prefixbench.analysis import strategy_costs
from prefixbench.analysis.numbers import mean, number, percent, total
from prefixbench.analysis.stats import paired
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.chat import Json

if TYPE_CHECKING:
    from prefixbench.analysis.tables import Run

CACHE_PRICE_RATIO = 0.1
CONVERSATION = ["arm", "repeat", "conversation"]
_SUMMED = ["prompt_tokens", "cached_tokens", "uncached_tokens", "output_tokens", "wait_s", "total_s"]


def timed(requests: pd.DataFrame) -> pd.DataFrame:
    """The requests that succeeded, without fact questions."""
    return requests[(requests.kind != "probe") & (requests.status == "ok")]


def by_conversation(requests: pd.DataFrame) -> pd.DataFrame:
    requests = timed(requests)
    frame = requests.groupby(CONVERSATION, sort=False)[_SUMMED].sum(skipna=False)
    stalls = requests.groupby([*CONVERSATION, "turn"], sort=False).wait_s.sum(skipna=False)
    frame["worst_stall_s"] = stalls.groupby(CONVERSATION).max(skipna=False)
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
    frames = [run.requests, run.conversations, run.events, run.facts]
    grouped = [dict(iter(frame.groupby("arm", sort=False))) for frame in frames]
    rows = {}
    for name, arm in run.meta["arms"].items():
        own = [groups.get(name, frame[:0]) for groups, frame in zip(grouped, frames, strict=True)]
        passes = run.passes[run.passes.arm == name]
        errors, failed = list(passes.error.dropna()), int((own[0].status == "error").sum())
        ended = passes.repeat.nunique() == run.meta["config"]["repeats"]
        status = "failed" if errors or failed else passes.status.iloc[0] if ended else "incomplete"
        if any(error.startswith("contaminated") for error in errors):
            own = [frame[:0] for frame in own]
        requests, conversations, events, facts = timed(own[0]), *own[1:]
        row = rows[name] = {
            "arm": name,
            "strategy": arm["strategy"],
            "source": run.meta["source"],
            "scripted": strategy_costs.scripted(events),
            "status": status,
            "failed": failed,
            "error": errors[0] if errors else None,
            **_measures(requests, conversations, cache_price_ratio),
            **strategy_costs.compactions(requests, events),
            **strategy_costs.retention(facts),
            "cold": next(iter(passes.cold.dropna()), None),
            "counters_agree": number(passes.counters_agree.min(skipna=False)),
            **arm["point"],
        }
        row["cost"] = prices.of(row)
    for name, row in rows.items():
        row |= _against_baseline(run, name, rows, grouped[1])
    return list(rows.values())


def _measures(requests: pd.DataFrame, conversations: pd.DataFrame, cache_price_ratio: float) -> Json:
    turns = requests[requests.kind == "turn"]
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
        **token_fields(total(requests.prompt_tokens), total(requests.cached_tokens), cache_price_ratio),
        "output_tokens": total(requests.output_tokens),
        "hit_pct": percent(total(requests.cached_tokens > 0), len(requests)),
        "request_cache_pct": mean(100 * requests.cached_tokens / requests.prompt_tokens),
        "uncached_per_conversation": mean(conversations.uncached_tokens),
        "wait_s": mean(conversations.wait_s),
        "worst_stall_s": mean(conversations.worst_stall_s),
        "first_ttft_s": mean(turns.ttft_s[turns.turn == 0]),
        "mean_ttft_s": mean(turns.ttft_s),
        "total_s": total(requests.total_s),
        **affinity,
    }


def baseline_of(meta: Json, name: str) -> str:
    """The first strategy at the same point of the sweep. With one strategy, the first arm with the same workload."""
    case = meta["arms"][name]["point"].get("case")
    arms = {other: arm for other, arm in meta["arms"].items() if arm["point"].get("case") == case}
    key = "point" if len({arm["label"] for arm in arms.values()}) > 1 else "workload"
    return str(next(other for other, arm in arms.items() if arm[key] == arms[name][key]))


def competes(load: Json) -> bool:
    """Whether conversations affect each other, which makes the repeat the unit of comparison."""
    return bool(load["concurrency"] > 1)


def _against_baseline(run: "Run", name: str, rows: dict[str, Json], conversations: dict[Any, pd.DataFrame]) -> Json:
    base = baseline_of(run.meta, name)
    arms = [run.meta["arms"][arm] for arm in (name, base)]
    unit = "repeat" if any(competes(arm["load"]) for arm in arms) else "conversation"
    fields = dict.fromkeys(f"{m}_change{end}" for m in ("uncached", "wait_s") for end in ("", "_low", "_high"))
    fields |= {"baseline": base, "unit": unit}
    if rows[name]["status"] != "ok":
        return fields | {"verdict": rows[name]["status"]}
    if name == base:
        return fields | {"verdict": "baseline"}
    if rows[base]["status"] != "ok":
        return fields | {"verdict": "no baseline"}
    ours, theirs = (conversations[arm].groupby(unit) for arm in (name, base))
    uncached = paired(ours.uncached_tokens.mean(skipna=False), theirs.uncached_tokens.mean(skipna=False))
    wait = paired(ours.wait_s.mean(skipna=False), theirs.wait_s.mean(skipna=False))
    verdict = wait.verdict() if wait else "not timed"
    if not _comparable(*(run.meta["servers"][arm["server"]] for arm in arms)):
        wait, verdict = None, "engines not ranked"
    for measure, gap in (("uncached", uncached), ("wait_s", wait)):
        if gap:
            fields |= {
                f"{measure}_change": gap.mean,
                f"{measure}_change_low": gap.low,
                f"{measure}_change_high": gap.high,
            }
    return fields | {"verdict": verdict}


def _comparable(one: Json, other: Json) -> bool:
    """Engines are ranked only at equal precision and template, and never on a CPU fallback."""
    if one["engine"] == other["engine"]:
        return True
    alike = all(one[key] and one[key] == other[key] for key in ("model", "template"))
    return alike and _precision(one) == _precision(other) and one["rankable"] and other["rankable"]


def _precision(server: Json) -> str:
    return str(server["precision"]).replace("float", "f")
