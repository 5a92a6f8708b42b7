"""What a proxy remembers: the state of a strategy after each of the latest replies of each conversation."""

import asyncio
import copy
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, fields

from prefixbench.core.archive import Archive
from prefixbench.core.estimate import estimate_tokens
from prefixbench.core.messages import Message, as_message, assistant, functions_of, reasoning_of
from prefixbench.core.requests import Reply, Request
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


class SharedRequest(Request):
    """A request that all copies of a strategy share. So is each one that a strategy makes of it with `replace`."""

    __slots__ = ()

    def __deepcopy__(self, _: object) -> "SharedRequest":
        return self


class SharedReply(Reply):
    """A finished reply, which all copies of a strategy share."""

    __slots__ = ()

    @classmethod
    def of(cls, reply: Reply) -> "SharedReply":
        kept = {each.name: getattr(reply, each.name) for each in fields(reply) if each.name != "extras"}
        return cls(**kept)

    def __deepcopy__(self, _: object) -> "SharedReply":
        return self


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
    reply: Reply = field(default_factory=Reply)  # as the strategy observed it
    shown: Message = field(default_factory=assistant)  # the reply that the client got
    call_ids: tuple[str, ...] = ()  # of that reply
    ancestors: tuple[int, ...] = ()  # the latest lineages before this one
    parent: "Step | None" = None
    chars: int = 0  # about how much text it holds
    is_continued: bool = False
    pause: asyncio.Task[None] | None = None  # the strategy's background work

    def fork(self) -> "Step":
        """Copies the state, so that changing the copy leaves this step as it is."""
        # Messages and tools are never changed in place, so the copy shares them.
        requests = (self.given, self.sent)
        memo: dict[int, object] = {id(each): each for one in requests for each in (*one.messages, *one.tools)}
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
        parent = step.parent if step.parent in self._keys else None
        own, parents = _pieces(step), _pieces(parent) if parent else {}
        new_chars = sum(_chars(piece) for key, piece in own.items() if key not in parents)
        step.chars = new_chars
        if parent:  # the text that both hold is in memory once, and counts for the newer one
            left_chars = sum(_chars(piece) for key, piece in parents.items() if key not in own)
            step.chars += parent.chars - left_chars
            self._charge(parent, left_chars)
        self._charge(step, step.chars)
        self._limit_counted_text(new_chars)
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

    def _limit_counted_text(self, new_chars: int) -> None:
        """The token estimator keeps each text that it has counted, which would outlive the steps."""
        self._counted_chars += new_chars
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


def _pieces(step: Step) -> dict[int, object]:
    """Gives the texts, messages and tools that a step holds, by their ids."""
    pieces = (*step.given.messages, *step.sent.messages, *step.archive.values(), step.given.tools)
    return {id(piece): piece for piece in pieces}


def _chars(piece: object) -> int:
    if isinstance(piece, str):
        return len(piece)
    if not isinstance(piece, dict):
        return 3 * len(str(piece))  # tools, which are many small objects
    message = as_message(piece)
    chars = sum(len(part.get("text") or str(part)) for part in parts_of(message.get("content")))
    chars += sum(len(function["arguments"]) for function in functions_of(message))
    return chars + len(reasoning_of(message)) + MESSAGE_OVERHEAD_CHARS
