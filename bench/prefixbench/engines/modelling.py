"""The part of an engine that builds a model of its cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from prefixbench.caches import rules
from prefixbench.caches.base import CacheModel
from prefixbench.core.messages import Json
from prefixbench.core.prefix import Tokens
from prefixbench.engines.setup import Setup

UNLIMITED_TOKENS = 2**60


@dataclass(frozen=True)
class Modelled:
    cache: CacheModel
    block_tokens: int
    used: tuple[rules.Rules, ...] = ()  # the rules beyond a plain model's
    cache_tokens: int | None = None  # None if it is taken as unlimited
    slots: int | None = None
    details: Json = field(default_factory=dict)

    def notes(self) -> list[str]:
        """Names the rules that no run has confirmed."""
        unrun = [each.version for each in self.used if not each.was_run]
        return [f"These cache rules of {name} were read in its source, and never run." for name in unrun]


class Modeller(ABC):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def empty_cache(self) -> Modelled:
        """Builds a cache with the settings that a launch would have."""

    @property
    @abstractmethod
    def version(self) -> str:
        """Names the engine and the version whose rules the cache follows."""

    @property
    def least_output_tokens(self) -> int:
        """Gives the fewest tokens that the engine's speaker asks for."""
        return 1

    def cached_script(self, script: Tokens, output_tokens: int) -> Tokens:
        """Gives the part of a scripted reply that the speaker puts into the cache, after a turn with that output."""
        return script
