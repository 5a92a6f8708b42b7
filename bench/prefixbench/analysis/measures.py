"""The groups of numbers that describe one arm. None means unknown, and docs/metrics.md defines each field."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """Sums over the arm, and the shares that follow from them."""

    prompt_tokens: int | None
    cached_tokens: int | None
    uncached_tokens: int | None
    cache_pct: float | None
    billable_tokens: float | None
    save_pct: float | None
    credit_tokens: int | None = None
    output_tokens: int | None = None
    hit_pct: float | None = None
    request_cache_pct: float | None = None
    uncached_per_conversation: float | None = None


@dataclass(frozen=True, kw_only=True)
class Times:
    """Means for one conversation or one turn. Only `total_s` is a sum over the arm."""

    wait_s: float | None
    compute_s: float | None = None
    worst_stall_s: float | None = None
    first_ttft_s: float | None
    mean_ttft_s: float | None
    total_s: float | None


@dataclass(frozen=True, kw_only=True)
class Affinity:
    """How often a turn was served in another place than the turn before it."""

    slot_switches: int | None = None
    slot_affinity_pct: float | None = None
    replica_switches: int | None = None
    replica_affinity_pct: float | None = None


@dataclass(frozen=True, kw_only=True)
class UnderLoad:
    """The spread of the waits, the throughput, and whether the client kept up."""

    ttft_p50_s: float | None = None
    ttft_p90_s: float | None = None
    ttft_p99_s: float | None = None
    ttft_target_s: float | None = None
    within_target_pct: float | None = None
    turns_per_s: float | None = None
    output_tokens_per_s: float | None = None
    late_p99_s: float | None = None
    client_lag_s: float | None = None
    client_bound: bool = False
    busiest_replica_pct: float | None = None


@dataclass(frozen=True, kw_only=True)
class LedgerSums:
    """Where the tokens that were not cached went."""

    new_tokens: int | None = None
    resent_client_tokens: int | None = None
    resent_template_tokens: int | None = None
    rounding_tokens: int | None = None
    lost_tokens: int | None = None
    unexplained_tokens: int | None = None
    reusable_tokens: int | None = None
    reply_tokens: int | None = None
    reuse_pct: float | None = None


@dataclass(frozen=True, kw_only=True)
class SideWork:
    """What a strategy did besides sending turns. The summaries' times are means for one compaction."""

    compactions: int = 0
    compaction_paths: str | None = None
    summary_prompt_tokens: float | None = None
    summary_cache_pct: float | None = None
    summary_prefill_s: float | None = None
    summary_decode_s: float | None = None
    turn_after_ttft_s: float | None = None
    background_requests: int = 0
    background_tokens: int | None = None
    background_s: float | None = None
    abandoned_requests: int = 0
    estimator_requests: int = 0
    eviction_paths: str | None = None
    recoveries: int = 0
    rereads: int = 0


@dataclass(frozen=True, kw_only=True)
class Retention:
    """What the last prompt of each conversation still holds."""

    text_kept_pct: float | None = None
    facts: int = 0
    facts_in_prompt: int | None = None
    facts_in_prompt_pct: float | None = None  # unknown when a fact depends on the text of a scripted summary
    facts_in_prompt_least_pct: float | None = None
    facts_in_archive_pct: float | None = None
    facts_answered_pct: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaskResults:
    """How the user's own agent did. Each repeat of a task counts as one task."""

    tasks: int = 0
    tasks_solved: int | None = None
    tasks_timed_out: int | None = None
    task_duration_s: float | None = None  # the mean
