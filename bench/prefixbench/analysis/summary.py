"""Sums up each arm of a run, and compares it with its baseline."""

from dataclasses import fields, replace

import pandas as pd

from prefixbench.analysis import strategy_costs
from prefixbench.analysis.arm_summary import ArmSummary, Status
from prefixbench.analysis.comparison import Side, baseline_of, compare
from prefixbench.analysis.conversations import stalls, timed
from prefixbench.analysis.frames import RunFrames
from prefixbench.analysis.measures import Affinity, LedgerSums, TaskResults, Times, Tokens, UnderLoad
from prefixbench.analysis.numbers import mean, number, percent, quantile, total
from prefixbench.analysis.strategy_costs import Prices
from prefixbench.misses.findings import counted, totals
from prefixbench.results.ledger_lines import Entry

CACHE_PRICE_RATIO = 0.1


def by_arm(run: RunFrames, cache_price_ratio: float, prices: Prices) -> list[ArmSummary]:
    sides = {name: Side(run, _summary(run, name, cache_price_ratio, prices)) for name in run.meta["arms"]}
    comparisons = compare([(side, sides[side.summary.baseline]) for side in sides.values()])
    return [
        replace(side.summary, comparison=comparison)
        for side, comparison in zip(sides.values(), comparisons, strict=True)
    ]


def _summary(run: RunFrames, name: str, cache_price_ratio: float, prices: Prices) -> ArmSummary:
    arm = run.meta["arms"][name]
    passes = run.passes[run.passes.arm == name]
    failed_requests = int((run.requests.status[run.requests.arm == name] == "error").sum())
    status, error = _status(run, name, passes, failed_requests)
    has_numbers = status is not Status.DAMAGED and not passes.contaminated.any()

    def own(frame: pd.DataFrame) -> pd.DataFrame:
        return frame[frame.arm == name] if has_numbers else frame[:0]

    requests, conversations, events = timed(own(run.requests)), own(run.conversations), own(run.events)
    tokens = _tokens(requests, conversations, cache_price_ratio)
    return ArmSummary(
        arm=name,
        strategy=arm["strategy"],
        label=arm["label"],
        group=_without_label(name, arm["label"]) if arm["point"] else "",
        source=run.meta["source"],
        scripted=strategy_costs.scripted(events),
        status=status,
        failed=failed_requests,
        error=error,
        conversations=len(conversations),
        turns=int((requests.kind == "turn").sum()),
        requests=len(requests),
        tokens=tokens,
        times=_times(requests, conversations),
        affinity=_affinity(conversations),
        load=_under_load(requests, passes, arm["load"]["ttft_target_s"]),
        ledger=_ledger(run.entries.get(name, []), len(requests)),
        side_work=strategy_costs.side_work(requests, events),
        retention=strategy_costs.retention(own(run.facts), own(run.text_kept)),
        task_results=_task_results(own(run.tasks)),
        overlapping=arm["load"]["overlapping"],
        cold=next(iter(passes.cold.dropna()), None),
        counters_agree=number(passes.counters_agree.min(skipna=False)),
        point=arm["point"],
        cost=prices.of(tokens),
        baseline=baseline_of(run.meta, name),
    )


def _without_label(name: str, label: str) -> str:
    """An arm's name has the form `case/label key=value`."""
    return name.replace(label, "", 1).replace("/ ", " ").strip(" /")


def _status(run: RunFrames, name: str, passes: pd.DataFrame, failed_requests: int) -> tuple[Status, str | None]:
    """Gives the arm's status and its first error."""
    for (damaged_arm, _), problem in run.damage.items():
        if damaged_arm == name:
            return Status.DAMAGED, problem
    error = next(iter(passes.error.dropna()), None)
    if error is not None or failed_requests:
        return Status.FAILED, error
    if passes.repeat.nunique() != run.meta["config"].get("repeats", 1):
        return Status.INCOMPLETE, None
    return Status(passes.status.iloc[0]), None


def token_shares(prompt: int | None, cached: int | None, cache_price_ratio: float) -> Tokens:
    """Gives the fields that follow from these two counts alone."""
    uncached = billable = saved = None
    if prompt is not None and cached is not None:
        uncached = max(0, prompt - cached)
        billable = uncached + cache_price_ratio * (prompt - uncached)
        saved = prompt - billable
    return Tokens(
        prompt_tokens=prompt,
        cached_tokens=cached,
        uncached_tokens=uncached,
        cache_pct=percent(cached, prompt),
        billable_tokens=billable,
        save_pct=percent(saved, prompt),
    )


def _tokens(requests: pd.DataFrame, conversations: pd.DataFrame, cache_price_ratio: float) -> Tokens:
    cached_tokens = requests.cached_tokens + requests.credit_tokens
    return replace(
        token_shares(total(requests.prompt_tokens), total(cached_tokens), cache_price_ratio),
        credit_tokens=total(requests.credit_tokens),
        output_tokens=total(requests.output_tokens),
        hit_pct=percent(total(requests.cached_tokens > 0), len(requests)),
        request_cache_pct=mean(100 * cached_tokens / requests.prompt_tokens),
        uncached_per_conversation=mean(conversations.uncached_tokens),
    )


def _times(requests: pd.DataFrame, conversations: pd.DataFrame) -> Times:
    turns = requests[requests.kind == "turn"]
    return Times(
        wait_s=mean(conversations.wait_s),
        compute_s=total(requests.compute_s / len(conversations)),
        worst_stall_s=mean(conversations.worst_stall_s),
        first_ttft_s=mean(turns.ttft_s[turns.turn == 0]),
        mean_ttft_s=mean(turns.ttft_s),
        total_s=total(requests.total_s),
    )


def _affinity(conversations: pd.DataFrame) -> Affinity:
    later_turns = total(conversations.turns - 1)
    slot_switches, replica_switches = total(conversations.slot_switches), total(conversations.replica_switches)

    def stayed_pct(switches: int | None) -> float | None:
        return None if switches is None else percent(later_turns - switches, later_turns)

    return Affinity(
        slot_switches=slot_switches,
        slot_affinity_pct=stayed_pct(slot_switches),
        replica_switches=replica_switches,
        replica_affinity_pct=stayed_pct(replica_switches),
    )


def _under_load(requests: pd.DataFrame, passes: pd.DataFrame, target_s: float) -> UnderLoad:
    turns = requests[requests.kind == "turn"]
    waits_s = stalls(requests)
    duration_s = total(passes.duration_s)
    output_tokens = total(requests.output_tokens)
    replica_shares = turns.replica.value_counts(normalize=True)
    return UnderLoad(
        ttft_p50_s=quantile(turns.ttft_s, 0.5),
        ttft_p90_s=quantile(turns.ttft_s, 0.9),
        ttft_p99_s=quantile(turns.ttft_s, 0.99),
        ttft_target_s=target_s,
        within_target_pct=percent(total(waits_s <= target_s), len(waits_s)),
        turns_per_s=len(turns) / duration_s if duration_s else None,
        output_tokens_per_s=output_tokens / duration_s if duration_s and output_tokens is not None else None,
        late_p99_s=quantile(turns.late_s, 0.99),
        client_lag_s=number(passes.client_lag_s.max()),
        client_bound=bool(passes.client_bound.any()),
        busiest_replica_pct=None if turns.replica.isna().any() else number(100 * replica_shares.max()),
    )


def _task_results(tasks: pd.DataFrame) -> TaskResults:
    if tasks.empty:
        return TaskResults()
    return TaskResults(
        tasks=len(tasks),
        tasks_solved=total(tasks.solved),
        tasks_timed_out=total(tasks.timed_out),
        task_duration_s=mean(tasks.duration_s),
    )


def _ledger(entries: list[Entry], requests: int) -> LedgerSums:
    """The sums are unknown unless the ledger covers every request."""
    entries = counted(entries)
    if not entries or len(entries) != requests:
        return LedgerSums()
    sums = dict(totals(entries))
    return LedgerSums(**{field.name: sums[field.name] for field in fields(LedgerSums)})
