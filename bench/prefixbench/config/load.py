"""The `load` section of a config: when conversations and their turns begin."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from prefixbench.config.base import Settings
from prefixbench.config.server import AtOnce


class LoadConfig(Settings):
    arrivals: Literal["fixed", "poisson", "recorded"] = "fixed"
    """When a conversation starts: as another ends, at random, or at the time in its log."""
    concurrency: AtOnce | None = None
    """Conversations in progress at once. By default 1 with `fixed` arrivals, and otherwise any number."""
    rate_per_s: PositiveFloat | None = None
    """Conversations that start each second, with `poisson` arrivals."""
    one_at_a_time: bool = False
    """The conversations in progress take turns, so the order of requests is the same in every run."""
    pin_slots: bool = False
    """Keep each conversation on one llama.cpp slot."""
    pause_s: NonNegativeFloat | Literal["scripted"] | None = None
    """The pause before each turn after the first. By default `scripted` with `recorded` arrivals, else 0."""
    speedup: PositiveFloat = 1.0
    """Divides recorded start times and scripted pauses."""
    side_per_s: Annotated[float, Field(ge=0, le=10_000)] = 0.0
    """Unrelated requests each second, at random times, which compete for the cache."""
    side_tokens: Annotated[int, Field(ge=1, le=2_000_000)] = 500
    """The size of each."""
    ttft_target_s: PositiveFloat = 1.0
    """The report gives the share of turns that waited no longer."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.arrivals == "poisson") != (self.rate_per_s is not None):
            raise ValueError("`arrivals: poisson` and `rate_per_s` go together: set both, or neither.")
        if self.one_at_a_time and (self.arrivals != "fixed" or self.side_per_s):
            raise ValueError("`one_at_a_time` allows neither timed arrivals nor side traffic: remove it.")
        return self

    @property
    def competing(self) -> bool:
        """Whether conversations share the cache with other traffic."""
        return self.arrivals != "fixed" or (self.concurrency or 1) > 1 or self.side_per_s > 0

    @property
    def overlapping(self) -> bool:
        return self.competing and not self.one_at_a_time

    def at_once(self, conversations: int) -> int:
        return min(conversations, self.concurrency or (1 if self.arrivals == "fixed" else conversations))

    def pause(self, scripted_s: float) -> float:
        if self.pause_s == "scripted" or (self.pause_s is None and self.arrivals == "recorded"):
            return scripted_s / self.speedup
        return self.pause_s or 0.0
