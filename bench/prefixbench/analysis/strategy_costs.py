"""An arm's side requests, compactions, retention and price."""

from dataclasses import dataclass

import pandas as pd

from prefixbench.analysis.arm_summary import Scripted
from prefixbench.analysis.measures import Retention, SideWork, Tokens
from prefixbench.analysis.numbers import mean, percent, total

TURN = ["repeat", "conversation", "turn"]
SCRIPTED_PATHS = ["scripted", "scripted fallback"]  # the events in which the script stood in for a model


@dataclass(frozen=True)
class Prices:
    """Per million tokens. The defaults are those behind TokenPilot's published costs, in dollars."""

    cached: float = 0.075
    uncached: float = 0.75
    output: float = 4.5

    def of(self, tokens: Tokens) -> float | None:
        cached, uncached, output = tokens.cached_tokens, tokens.uncached_tokens, tokens.output_tokens
        if cached is None or uncached is None or output is None:
            return None
        return (cached * self.cached + uncached * self.uncached + output * self.output) / 1e6


def side_work(requests: pd.DataFrame, events: pd.DataFrame) -> SideWork:
    attempts = events[events.kind == "compaction"]
    summaries = requests[(requests.kind == "summary") & ~requests.abandoned]
    background = requests[requests.background]
    each = summaries.groupby(TURN)[["ttft_s", "total_s"]].sum(skipna=False)
    after = requests[requests.kind == "turn"].merge(attempts[TURN].drop_duplicates())
    return SideWork(
        compactions=len(attempts),
        compaction_paths=counted(attempts.path),
        summary_prompt_tokens=mean(summaries.prompt_tokens),
        summary_cache_pct=percent(total(summaries.cached_tokens), total(summaries.prompt_tokens)),
        summary_prefill_s=mean(each.ttft_s),
        summary_decode_s=mean(each.total_s - each.ttft_s),
        turn_after_ttft_s=mean(after.ttft_s),
        background_requests=int(requests.background.sum()),
        background_tokens=total(background.uncached_tokens) if len(background) else 0,
        background_s=total(background.total_s) if len(background) else 0.0,
        abandoned_requests=int(requests.abandoned.sum()),
        estimator_requests=int((requests.kind == "estimator").sum()),
        eviction_paths=counted(events.path[events.kind == "eviction"]),
        recoveries=int((events.path == "recovery").sum()),
        rereads=int((events.path == "re-read").sum()),
    )


def counted(paths: "pd.Series[str]") -> str | None:
    return ", ".join(f"{count} {path}" for path, count in paths.value_counts(sort=False).items()) or None


def retention(facts: pd.DataFrame, text_kept: pd.DataFrame) -> Retention:
    asked = facts.answered[facts.kind != "sampled"]
    return Retention(
        text_kept_pct=percent(total(text_kept.kept_words), total(text_kept.words)),
        facts=len(facts),
        facts_in_prompt=total(facts.in_prompt.fillna(False)),
        facts_in_prompt_pct=percent(total(facts.in_prompt), len(facts)),
        facts_in_prompt_least_pct=percent(total(facts.in_prompt.fillna(False)), len(facts)),
        facts_in_archive_pct=percent(total(facts.in_archive), len(facts)),
        facts_answered_pct=percent(total(asked), len(asked)),
    )


def scripted(events: pd.DataFrame) -> tuple[Scripted, ...]:
    """Gives the parts of an arm's results that rest on the script, and not on a model."""
    compaction_paths = events.path[events.kind == "compaction"]
    eviction_paths = events.path[events.kind == "eviction"]
    is_used = {
        Scripted.SUMMARIES: compaction_paths.isin(SCRIPTED_PATHS).any(),
        Scripted.TASK_BOUNDARIES: eviction_paths.isin([*SCRIPTED_PATHS, "rule"]).any(),
        Scripted.NEEDED_DETAILS: (events.kind == "lookup").any(),
    }
    return tuple(part for part in Scripted if is_used[part])
