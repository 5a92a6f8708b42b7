"""What `plan` finds."""

from dataclasses import dataclass

from prefixbench.core.messages import Json


@dataclass(frozen=True)
class Point:
    agents: int
    cached_pct: float
    uncached_tokens: int  # in one conversation
    lost_pct: float  # of the tokens of later turns: cached for one agent, and missed among these
    unordered_cached_pct: float | None  # with random pauses, where the other figures are for agents that take turns
    is_scaled: bool  # fewer agents on a smaller server stood in for them
    mean_ttft_s: float | None = None  # only with a fit, and never where it is scaled
    p90_ttft_s: float | None = None


@dataclass(frozen=True)
class Option:
    """A change that was tried. The first option of a plan is the start, before any change."""

    topic: str
    name: str
    is_advised: bool
    price: str | None  # why it is never advised
    capacity_tokens: int  # of one replica
    most_agents: int  # 0 if the server would not start
    gained_agents: int  # over the settings that it is a change to
    cached_pct: float | None  # with `Plan.compared_agents`
    uncached_tokens: int | None
    strategy: str
    server: Json  # the keys of a config's `server` that plan has set
    command: str | None


@dataclass(frozen=True)
class Plan:
    engine: str
    model: str
    device: str
    replicas: int
    memory_gb: float  # of each
    host_memory_gb: float
    context_tokens: int
    capacity_tokens: int  # of one replica
    whole_conversations: int  # that fit all replicas at their longest, if they share nothing
    most_agents: int
    is_lower_bound: bool  # no more agents were tried
    command: str
    strategy: str | None  # to put before the server with `prefixbench proxy`
    agents: int | None  # the number that was asked for
    holds_agents: bool | None
    least_memory_gb: float | None
    compared_agents: int
    candidates: list[Option]
    curve: list[Point]
    start_curve: list[Point]  # before any change; empty if none is advised
    ttft_error: float | None  # the median share by which held-out requests were off
    notes: list[str]
    config: Json  # for `run`
