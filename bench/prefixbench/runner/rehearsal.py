"""What an arm will send, found by replaying it against no server."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prefixbench.core.estimate import message_tokens, request_tokens
from prefixbench.core.requests import Reply, Request, Route
from prefixbench.results.lines import Line, Record
from prefixbench.runner.experiment import Arm

LONGEST_KEPT = 3  # the estimate may put near-equal prompts in the wrong order


@dataclass
class Rehearsal:
    context: int
    count: Callable[[Request], int] = request_tokens
    may_truncate: bool = False
    block_tokens: int | None = None
    requests: int = 0
    turns: int = 0
    asks_model: bool = False  # for a summary or an estimate
    prompt_tokens: int = 0
    work_tokens: int = 0  # a rough guess at the prefill, for the time estimate
    _longest: list[tuple[int, int, Request]] = field(default_factory=list)
    _last: Request = field(default_factory=lambda: Request(()))

    async def send(self, request: Request, route: Route) -> Reply:
        tokens = self.count(request)
        self.requests += 1
        self.prompt_tokens += tokens
        shared = 0
        for old, new in zip(self._last.messages, request.messages, strict=False):
            if old != new or self._last.tools != request.tools:
                break
            shared += message_tokens(new)
        self.work_tokens += max(1, tokens - shared) + 10 * request.max_tokens
        self._last = request
        push = heapq.heappush if len(self._longest) < LONGEST_KEPT else heapq.heappushpop
        push(self._longest, (tokens + request.max_tokens, self.requests, request))
        return Reply(finish_reason="length")

    def watch(self, line: Line) -> None:
        if isinstance(line, Record):
            self.turns += line.kind == "turn"
            self.asks_model |= line.kind in ("summary", "estimator")

    @property
    def longest(self) -> list[Request]:
        return [request for *_, request in sorted(self._longest, reverse=True)]


def hurried(arm: Arm, context: int) -> Arm:
    """Gives the arm in a form that waits for nothing, yet has the output lengths of its own load."""
    concurrency = 2 if arm.load.overlapping else 1
    load = arm.load.model_copy(
        update={"arrivals": "fixed", "rate_per_s": None, "side_per_s": 0, "concurrency": concurrency}
    )
    # With `ask_facts`, the replay leaves scoring to its caller, which a rehearsal has no use for.
    return replace(arm, load=load, ask_facts=True, scripted_summary_tokens=arm.scripted_summary_tokens or context // 16)
