"""The lines of a run folder's files."""

from typing import Any, Literal

from msgspec import Struct

from prefixbench.chat import CacheUse, Kind


class Line(Struct, kw_only=True):
    arm: str
    repeat: int = 0


class Record(Line, kw_only=True):
    """One request, in requests.jsonl."""

    strategy: str
    conversation: str
    turn: int
    kind: Kind
    status: Literal["ok", "error"]
    error: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    ttft_s: float | None = None
    total_s: float | None = None
    slot: int | None = None
    replica: int | None = None
    number: int = 0  # its place among the requests of this repeat, in the order of sending
    round: int = 0  # where arms take turns, each has one or more conversations in each round
    background: bool = False  # it was sent during a pause
    abandoned: bool = False  # it was closed early, as the pause was over
    sent_s: float = 0.0  # since the arm began
    late_s: float = 0.0  # how long after its due time the turn began
    held_s: float | None = 0.0  # how long this side request held a turn up
    first_chunk_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None


class Pass(Line, kw_only=True):
    """One cold-started repeat of an arm that came to an end, in arms.jsonl."""

    status: Literal["ok", "failed", "skipped"] = "ok"
    error: str | None = None
    hardware: str | None = None  # of the machine that ran it
    cold: str | None = None  # the reset that was proven, or "unverified"
    duration_s: float | None = None
    counters: dict[str, float | None] = {}  # the change in the server's own counters
    counters_agree: bool | None = None
    client_lag_s: float | None = None  # the 99th percentile of how late the client's timers fired
    client_bound: bool = False
    warnings: list[str] = []

    def fail(self, error: str) -> None:
        self.status, self.error = "failed", error


class Event(Line, kw_only=True):
    """A compaction, an eviction check or a lookup of a lost detail, in events.jsonl."""

    conversation: str
    turn: int
    kind: str
    path: str
    reason: str | None = None
    freed_tokens: int = 0  # estimated


class FactScore(Line, kw_only=True):
    """One fact at the end of its conversation, in facts.jsonl."""

    conversation: str
    kind: str
    in_prompt: bool | None
    in_archive: bool
    answered: bool | None


class Scrape(Line, kw_only=True):
    """One reading of the server's metrics, in metrics.jsonl."""

    time_s: float
    values: dict[str, float | None]  # under the common names
    series: dict[str, Any] = {}  # under the server's own, at the arm's start and end


class Prompt(Line, kw_only=True, omit_defaults=True):
    """One request, in text/prompts.jsonl, as a change to the previous one of its conversation."""

    number: int
    conversation: str
    messages: list[dict[str, Any] | tuple[int, int]]  # a message, or a range of the previous request's
    tools: list[dict[str, Any]] | None = None  # None: as before
    options: dict[str, Any] = {}
    cache: CacheUse = "use"


class Failure(Line, kw_only=True):
    """A server's own words on a request with the user's text, in text/failures.jsonl."""

    number: int
    error: str


class Trajectory(Line, kw_only=True):
    """The whole history of a live agent, in text/trajectories.jsonl."""

    id: str
    tools: list[dict[str, Any]]
    trajectory: list[dict[str, Any]]
