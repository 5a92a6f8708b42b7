"""What a proxy remembers: the state of a strategy after each of the latest replies of each conversation."""

import asyncio
import copy
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from prefixbench.core.archive import Archive
from prefixbench.core.estimate import estimate_tokens
from prefixbench.core.messages import Message, assistant, functions_of, reasoning_of
from prefixbench.core.requests import Request
from prefixbench.strategies import Strategy
from prefixbench.wire.requests.parts import parts_of

NO_REQUEST = Request(())
MOST_STEPS = 4096
MOST_CHARS = 128 << 20
KEPT_STEPS_OF_CONVERSATION = 6  # a branch from further back starts afresh
MESSAGE_OVERHEAD_CHARS = 400
MOST_COUNTED_CHARS = 8 << 20

# Recovery calls and their results, by the place in the history and the mark of the reply that they led to.
Recoveries = dict[tuple[int, int], list[Message]]


@dataclass(eq=False)
class Step:
    """One request of a conversation. A later request works on a fork, so any number of them can go on from it."""

    strategy: Strategy
    conversation: int
    turn: int = 0
    lineage: int = 0  # a hash of every request that the strategy has seen
    archive: Archive = field(default_factory=Archive)
    recoveries: Recoveries = field(default_factory=dict)
    given: Request = NO_REQUEST  # as the client sent it
    given_hash: int = 0
    sent: Request = NO_REQUEST
    cached: Request = NO_REQUEST  # what the server last got: `sent`, or a prewarming request
    written: Message = field(default_factory=assistant)  # the reply that the strategy observed
    shown: Message = field(default_factory=assistant)  # the reply that the client got
    call_ids: tuple[str, ...] = ()  # of that reply
    ancestors: tuple[int, ...] = ()  # the latest lineages before this one
    parent: "Step | None" = None
    is_continued: bool = False
    pause: asyncio.Task[None] | None = None  # the strategy's background work

    def fork(self, echo: Message | None = None) -> "Step":
        """Copies the state. In the copy, the strategy has observed `echo`, the client's spelling of the reply."""
        # Messages and tools are never changed in place, so the copy shares them.
        requests = (self.given, self.sent)
        memo: dict[int, object] = {id(each): each for one in requests for each in (*one.messages, *one.tools)}
        if echo:
            memo[id(self.written)] = echo
        forked = copy.copy(self)
        forked.strategy = copy.deepcopy(self.strategy, memo)
        forked.archive, forked.recoveries = Archive(self.archive), dict(self.recoveries)
        forked.is_continued, forked.pause = False, None
        return forked


class Steps:
    """Finds steps by key. When there are too many, or they hold too much text, it forgets the oldest."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, dict[Step, None]] = {}
        self._keys: OrderedDict[Step, list[Hashable]] = OrderedDict()
        self._chars: dict[Step, int] = {}
        self.total_chars = 0
        self._counted_chars = 0

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, key: Hashable) -> list[Step]:
        """Gives the steps under a key, oldest first."""
        return list(self._by_key.get(key, ()))

    def add(self, step: Step, keys: list[Hashable]) -> None:
        self._keys[step] = keys
        for key in keys:
            self._by_key.setdefault(key, {})[step] = None
        self._charge(step, _held_chars(step, set()))
        self._limit_counted_text(step)
        if step.parent and step.parent in self._keys:  # the text that both hold is in memory once
            shared = {id(each) for each in _pieces(step)}
            self._charge(step.parent, _held_chars(step.parent, shared))
        oldest: Step | None = step
        for _ in range(KEPT_STEPS_OF_CONVERSATION):
            oldest = oldest and oldest.parent
        if oldest:
            self._forget(oldest)
        while len(self._keys) > MOST_STEPS or (self.total_chars > MOST_CHARS and len(self._keys) > 1):
            self._forget(next(iter(self._keys)))

    def _charge(self, step: Step, chars: int) -> None:
        self.total_chars += chars - self._chars.get(step, 0)
        self._chars[step] = chars

    def _limit_counted_text(self, step: Step) -> None:
        """The token estimator keeps each text that it has counted, which would outlive the steps."""
        self._counted_chars += _held_chars(step, {id(each) for each in _pieces(step.parent)} if step.parent else set())
        if self._counted_chars > max(MOST_COUNTED_CHARS, self.total_chars // 2):
            estimate_tokens.cache_clear()
            self._counted_chars = 0

    def _forget(self, step: Step) -> None:
        for key in self._keys.pop(step, ()):
            del self._by_key[key][step]
            if not self._by_key[key]:
                del self._by_key[key]
        self.total_chars -= self._chars.pop(step, 0)
        if step.pause:
            step.pause.cancel()
        # Its children still point to it.
        step.strategy, step.archive, step.recoveries, step.parent = Strategy(), Archive(), {}, None
        step.given = step.sent = step.cached = NO_REQUEST


def _pieces(step: Step) -> Iterable[object]:
    return (*step.given.messages, *step.sent.messages, *step.archive.values(), step.given.tools)


def _held_chars(step: Step, shared_ids: set[int]) -> int:
    own = {id(piece): piece for piece in _pieces(step) if id(piece) not in shared_ids}
    return sum(map(_chars, own.values()))


def _chars(piece: object) -> int:
    if isinstance(piece, str):
        return len(piece)
    if not isinstance(piece, dict):
        return 3 * len(str(piece))  # tools, which are many small objects
    message: Message = piece  # type: ignore[assignment]
    chars = sum(len(part.get("text") or str(part)) for part in parts_of(message.get("content")))
    chars += sum(len(function["arguments"]) for function in functions_of(message))
    return chars + len(reasoning_of(message)) + MESSAGE_OVERHEAD_CHARS
