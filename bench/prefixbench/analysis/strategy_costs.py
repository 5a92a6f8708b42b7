"""An arm's side requests, compactions, retention and price."""

from dataclasses import dataclass

import pandas as pd

from prefixbench.analysis.numbers import mean, percent, total
from prefixbench.core.messages import Json

TURN = ["repeat", "conversation", "turn"]


@dataclass(frozen=True)
class Prices:
    """Per million tokens. The defaults are those behind TokenPilot's published costs, in dollars."""

    cached: float = 0.075
    uncached: float = 0.75
    output: float = 4.5

    def of(self, row: Json) -> float | None:
        counts = row["cached_tokens"], row["uncached_tokens"], row["output_tokens"]
        if None in counts:
            return None
        return float(counts[0] * self.cached + counts[1] * self.uncached + counts[2] * self.output) / 1e6


def compactions(requests: pd.DataFrame, events: pd.DataFrame) -> Json:
    """Times are means for one compaction, over all the requests that it took."""
    attempts = events[events.kind == "compaction"]
    summaries, background = requests[(requests.kind == "summary") & ~requests.abandoned], requests[requests.background]
    each = summaries.groupby(TURN)[["ttft_s", "total_s"]].sum(skipna=False)
    after = requests[requests.kind == "turn"].merge(attempts[TURN].drop_duplicates())
    return {
        "compactions": len(attempts),
        "compaction_paths": counted(attempts.path),
        "summary_prompt_tokens": mean(summaries.prompt_tokens),
        "summary_cache_pct": percent(total(summaries.cached_tokens), total(summaries.prompt_tokens)),
        "summary_prefill_s": mean(each.ttft_s),
        "summary_decode_s": mean(each.total_s - each.ttft_s),
        "turn_after_ttft_s": mean(after.ttft_s),
        "background_requests": int(requests.background.sum()),
        "background_tokens": total(background.uncached_tokens) if len(background) else 0,
        "background_s": total(background.total_s) if len(background) else 0.0,
        "abandoned_requests": int(requests.abandoned.sum()),
        "estimator_requests": int((requests.kind == "estimator").sum()),
        "eviction_paths": counted(events.path[events.kind == "eviction"]),
        "recoveries": int((events.path == "recovery").sum()),
        "rereads": int((events.path == "re-read").sum()),
    }


def counted(paths: "pd.Series[str]") -> str | None:
    return ", ".join(f"{count} {path}" for path, count in paths.value_counts(sort=False).items()) or None


def retention(facts: pd.DataFrame, text_kept: pd.DataFrame) -> Json:
    """A share is unknown when any of its facts depends on the text of a scripted summary."""
    asked = facts.answered[facts.kind != "sampled"]
    return {
        "text_kept_pct": percent(total(text_kept.kept_words), total(text_kept.words)),
        "facts": len(facts),
        "facts_in_prompt": total(facts.in_prompt.fillna(False)),
        "facts_in_prompt_pct": percent(total(facts.in_prompt), len(facts)),
        "facts_in_prompt_least_pct": percent(total(facts.in_prompt.fillna(False)), len(facts)),
        "facts_in_archive_pct": percent(total(facts.in_archive), len(facts)),
        "facts_answered_pct": percent(total(asked), len(asked)),
    }


def scripted(events: pd.DataFrame) -> str | None:
    """The parts of an arm's results that rest on the script, not on a model."""
    stand_in = events.path.map(lambda path: path.startswith("scripted")).astype(bool)
    parts = {
        "summaries": (stand_in & (events.kind == "compaction")).any(),
        "task boundaries": ((stand_in | (events.path == "rule")) & (events.kind == "eviction")).any(),
        "needed details": (events.kind == "lookup").any(),
    }
    return ", ".join(name for name, used in parts.items() if used) or None
