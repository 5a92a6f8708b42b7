"""Token sums over all that was sent to a server, which its own counters should match."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from prefixbench.core.requests import Reply


@dataclass
class RequestSums:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    without_prompt_count: int = 0  # requests
    without_cached_count: int = 0

    def add(self, reply: Reply) -> None:
        self.prompt_tokens += reply.prompt_tokens or 0
        self.cached_tokens += reply.cached_tokens or 0
        self.without_prompt_count += reply.prompt_tokens is None
        self.without_cached_count += reply.cached_tokens is None

    @staticmethod
    def of(parts: Sequence["RequestSums"]) -> "RequestSums":
        return RequestSums(*(sum(values) for values in zip(*map(astuple, parts), strict=True)))

    def since(self, earlier: "RequestSums") -> "RequestSums":
        return RequestSums(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))
