"""The settings that a server really has."""

from dataclasses import dataclass, field

from prefixbench.core.messages import Json
from prefixbench.models.shape import Kind


@dataclass
class Resolved:
    """What the running server says of itself. None is unknown."""

    version: str | None = None
    context: int | None = None
    block_tokens: int | None = None
    cache_tokens: int | None = None
    slots: int | None = None
    caching: bool | None = None
    precision: str | None = None
    kind: Kind | None = None  # of its model
    flags: list[str] = field(default_factory=list)  # its settings for saved states, written as a command line
    details: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
