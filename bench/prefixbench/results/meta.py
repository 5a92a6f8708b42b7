"""The fields of run.json, which says what a run measured, and on what."""

from typing import Any, Literal, NotRequired, TypedDict

Source = Literal["measured", "simulated"]


class ServerDescription(TypedDict):
    """One server of a run. None means unknown."""

    engine: str
    model: str | None
    version: str | None
    url: str | None  # only of a server that we attached to
    command: list[str] | None  # only of a server that we launched
    replicas: int
    device: str | None
    precision: str | None
    template: str | None  # a digest of the chat template
    context: int | None
    block_tokens: int | None
    cache_tokens: int | None
    slots: int | None
    caching: bool | None
    rankable: bool  # its times may be set against those of another engine
    needs_checkpoints: bool
    has_windows: bool
    details: dict[str, Any]  # under the engine's own names
    notes: list[str]
    # The rest come from the checks of a live server, so a simulated one has none.
    env: NotRequired[dict[str, str] | None]
    reports_cached: NotRequired[bool | None]
    hits: NotRequired[bool | None]
    probe_tokens: NotRequired[int | None]
    renders_tools: NotRequired[bool | None]
    unrelated_cached_tokens: NotRequired[int | None]


class LoadMeta(TypedDict):
    """The part of an arm's `load` settings that is read back. The file holds the other settings too."""

    arrivals: str
    concurrency: int | None
    ttft_target_s: float
    competing: bool  # conversations share the cache with other traffic
    overlapping: bool  # and their requests can be in flight at the same time


class ArmMeta(TypedDict):
    """The settings of one arm."""

    strategy: str
    label: str
    options: dict[str, Any]
    server: str  # a key of `RunMeta.servers`, once that server has started
    point: dict[str, Any]  # its case, and its value of each swept key
    workload: dict[str, Any]  # the settings, which differ by `kind`
    script: str  # a digest of its conversations
    private: bool  # its prompts are the user's own
    fresh_repeats: bool  # each repeat plays other conversations
    is_control: bool  # its strategy is meant to change nothing
    mends_agent: bool  # it undoes a logged agent's edits to the history
    load: LoadMeta


class Hardware(TypedDict):
    """The machine on which the run began."""

    system: str
    cpu: str
    cores: int
    memory_gib: int
    device: str
    gpus: list[str]


class ExperimentMeta(TypedDict):
    """The part of run.json that follows from the config."""

    name: str
    source: Source
    config: dict[str, Any]
    arms: dict[str, ArmMeta]
    notes: list[str]


class RunMeta(ExperimentMeta):
    """The whole of run.json."""

    format: int
    created: str
    fingerprint: str  # a digest of all that must be as it was for the run to go on
    versions: dict[str, str]
    hardware: Hardware
    servers: dict[str, ServerDescription]
