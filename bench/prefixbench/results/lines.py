"""The lines of a run folder's files."""

from typing import Any, Literal

from msgspec import Struct

from prefixbench.core.requests import Api, CacheUse, Kind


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
    compute_s: float = 0.0  # how long the strategy's own code held this turn up
    credit_tokens: int = 0  # of the reply before it, which were prefilled here but which a live server would hold
    rate_limits: int = 0  # how often the server answered 429 first; the times are those of the last try
    rate_limit_s: float = 0.0  # the time that this took, which is not counted as wait
    api: Api = "chat"  # in which it was sent
    is_streamed: bool = True  # an agent that does not stream waits for the whole reply
    first_chunk_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None


class PassResult(Line, kw_only=True):
    """One cold-started repeat of an arm that came to an end, in arms.jsonl."""

    status: Literal["ok", "failed", "skipped"] = "ok"
    error: str | None = None
    hardware: str | None = None  # of the machine that ran it
    cold: str | None = None  # the reset that was proven, or "unverified"
    duration_s: float | None = None
    counters: dict[str, float | None] = {}  # the change in the server's own counters
    counter_gaps: dict[str, int] = {}  # by how much they exceed the sums over the requests
    counters_agree: bool | None = None
    client_lag_s: float | None = None  # the 99th percentile of how late the client's timers fired
    client_bound: bool = False
    warnings: list[str] = []
    contaminated: bool = False  # it did not start cold
    acted: bool | None = None  # whether the strategy changed any request, or sent one of its own
    sitting: str | None = None  # equal for the passes that ran in one go, on one server
    rounds: int = 1  # more than 1 where it took turns with the arms that it is compared with
    lines: dict[str, int] = {}  # how many it wrote to each file

    def __post_init__(self) -> None:
        if self.error and self.error.startswith("contaminated"):  # format 1 said so only in words
            self.contaminated = True

    def fail(self, error: str) -> None:
        self.status, self.error = "failed", error


class Checkpoint(Line, kw_only=True):
    """Where an arm stood when a round ended, in rounds.jsonl. An interrupted run goes on from the last one."""

    rounds_done: int
    result: PassResult  # so far
    lines: dict[str, int] = {}  # how many it had written to each file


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


class TextScore(Line, kw_only=True):
    """How much of a conversation's text its last prompt still holds, in text_kept.jsonl."""

    conversation: str
    words: int
    kept_words: int


class TaskScore(Line, kw_only=True):
    """How the user's own agent did on one task, in tasks.jsonl."""

    conversation: str  # the task's name
    solved: bool
    timed_out: bool
    duration_s: float


class TaskOutput(Line, kw_only=True):
    """The end of what the agent and the check printed, in text/task_output.jsonl."""

    conversation: str
    agent: str
    check: str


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


class Progress(Struct):
    """What an interrupted arm needs to go on."""

    checkpoint: Checkpoint
    records: list[Record]
    prompts: list[Prompt]


class Failure(Line, kw_only=True):
    """A server's own words on a request with the user's text, in text/failures.jsonl."""

    number: int
    error: str


class Trajectory(Line, kw_only=True):
    """The whole history of a live agent, in text/trajectories.jsonl."""

    id: str
    tools: list[dict[str, Any]]
    trajectory: list[dict[str, Any]]
