"""A tier in host memory behind vLLM's or SGLang's cache. Both need a GPU, so these rules were read and never run."""

from dataclasses import replace
from enum import Enum, auto

from prefixbench.caches.base import CacheModel, Match
from prefixbench.core.prefix import Tokens


class Copies(Enum):
    """What goes to the host tier."""

    PROMPT = auto()  # vLLM
    EVERYTHING = auto()  # SGLang's write_through and write_back
    REUSED = auto()  # SGLang's write_through_selective


class Offloaded(CacheModel):
    """The host tier is a second cache of the same kind. It repeats the device's content, so it must be larger."""

    def __init__(self, device: CacheModel, host: CacheModel, copies: Copies, least_loaded_tokens: int = 1) -> None:
        self.device, self.host, self.copies, self.least_loaded_tokens = device, host, copies, least_loaded_tokens
        self._latest: dict[Match, Match] = {}  # each of our matches → the device's
        self._running: dict[Match, Match] = {}

    def match(self, prompt: Tokens, slot: int | None = None, reuse: bool = True) -> Match:
        match = on_device = self.device.match(prompt, slot, reuse)
        on_host = self.host.match(on_device.prompt)
        loaded_tokens = on_host.cached_tokens - on_device.cached_tokens
        if loaded_tokens >= self.least_loaded_tokens:
            match = replace(on_host, offloaded_tokens=loaded_tokens)
        self._latest = {match: on_device}
        return match

    def hold(self, match: Match, total_tokens: int) -> bool:
        on_device = self._running.get(match) or self._latest[match]
        if not self.device.hold(on_device, total_tokens):
            return False
        self._running[match] = on_device
        return True

    def insert(self, match: Match, tokens: Tokens, finished: bool) -> None:
        self.device.insert(self._running[match], tokens, finished)
        if not finished:
            return
        if self.copies is Copies.EVERYTHING:
            self.host.serve(match.prompt, tokens[len(match.prompt) :])
        elif self.copies is Copies.PROMPT:
            self.host.serve(match.prompt, "")
        elif match.cached_tokens:
            self.host.serve(match.prompt[: match.cached_tokens], "")

    def release(self, match: Match) -> None:
        self.device.release(self._running.pop(match))

    def room_tokens(self, requests: int) -> float:
        return self.device.room_tokens(requests)
