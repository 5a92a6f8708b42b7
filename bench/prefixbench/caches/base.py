"""The steps that every cache model offers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from prefixbench.core.prefix import Tokens

_LAST_CODE_POINT = 0x10FFFF  # no vocabulary reaches the top 65,536


@dataclass(frozen=True, eq=False)
class Match:
    """What a prompt finds in the cache. It also stands for its request in the later steps."""

    prompt: Tokens = field(repr=False)  # as the cache knows it: salted, if the request may not reuse anything
    cached_tokens: int
    common_tokens: int  # what a plain model would have reused of the same cache
    state_tokens: int | None = None  # where the last usable saved state lay, or None if there was none
    offloaded_tokens: int = 0  # the part of `cached_tokens` that comes from host memory
    slot: int | None = None


class CacheModel(ABC):
    """A request goes through `match`, `hold`, `insert` and `release`. Several may be under way at once."""

    _salts = 0

    @abstractmethod
    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        """Looks a prompt up, and stores or evicts nothing. Hold the match before any other request takes a step."""

    @abstractmethod
    def hold(self, match: Match, total_tokens: int) -> bool:
        """Keeps the match from eviction, and makes room for `total_tokens`. A later call may ask for more.

        It gives False, and changes nothing, when other running requests leave too little room.
        """

    @abstractmethod
    def insert(self, match: Match, tokens: Tokens, finished: bool) -> None:
        """Stores `tokens`, which are all that the request has computed: part of `match.prompt`, or it and output."""

    @abstractmethod
    def release(self, match: Match) -> None:
        """Ends a request that finished or was preempted. What it inserted stays until it is evicted."""

    def room_tokens(self, requests: int) -> float:
        """Gives about how many more tokens each of so many running requests can hold."""
        return math.inf

    def serve(self, prompt: Tokens, output: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        """Takes a lone request through all steps. `output` lacks the last generated token, which is never computed."""
        match = self.match(prompt, slot, reuse)
        if not self.hold(match, len(prompt) + len(output)):
            raise RuntimeError("A request cannot be served at once while others hold the cache.")
        if output:
            self.insert(match, match.prompt, finished=False)
        self.insert(match, match.prompt + output, finished=True)
        self.release(match)
        return match

    def _salted(self, prompt: Tokens) -> Tokens:
        """Changes the first token, so that the prompt shares nothing with any other."""
        self._salts += 1
        return chr(_LAST_CODE_POINT - self._salts % 0x10000) + prompt[1:]


def round_down(tokens: int, step: int) -> int:
    return tokens // step * step
