"""What an arm will send, found by replaying it against no server."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from prefixbench.chat import Conversation, Reply, Request, Route, message_tokens, request_tokens
from prefixbench.experiment import Arm
from prefixbench.records import Line, Record
from prefixbench.replay import replay
from prefixbench.session import Trial

LONGEST_KEPT = 3  # the estimate may put near-equal prompts in the wrong order


@dataclass
class Plan:
    context: int
    count: Callable[[Request], int] = request_tokens
    may_truncate: bool = False
    slots: int | None = None
    requests: int = 0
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

    @property
    def longest(self) -> list[Request]:
        return [request for *_, request in sorted(self._longest, reverse=True)]


async def plan_arm(
    arm: Arm, conversations: Sequence[Conversation], context: int, count: Callable[[Request], int] = request_tokens
) -> Plan:
    plan = Plan(context, count)
    # Nothing waits for its time, yet the output lengths stay those of the arm's own load.
    load = arm.load.model_copy(
        update={"arrivals": "fixed", "rate_per_s": None, "side_per_s": 0, "concurrency": 1 + arm.load.overlapping}
    )
    # With `ask_facts`, the replay leaves scoring to its caller, which a plan has no use for.
    hurried = replace(
        arm, load=load, ask_facts=True, scripted_summary_tokens=arm.scripted_summary_tokens or context // 16
    )

    def watch(line: Line) -> None:
        plan.asks_model |= isinstance(line, Record) and line.kind in ("summary", "estimator")

    await replay(Trial(hurried, 0, plan, watch, skips_idle_time=True), conversations)
    return plan
