"""`repair`: makes each request extend a prompt that the server holds, and notes what has changed."""

from collections import deque
from dataclasses import dataclass, field, replace

from prefixbench.core.alignment import fingerprint
from prefixbench.core.messages import same_json, text_of
from prefixbench.core.prefix import common_prefix
from prefixbench.core.requests import Reply, Request
from prefixbench.strategies.base import Host, Strategy
from prefixbench.strategies.repair.cost import fits_context, uncached_chars
from prefixbench.strategies.repair.extension import Held, extended

MOST_HELD = 8  # how many requests back a retry or a branch may start


@dataclass
class Repair(Strategy):
    """Leaves earlier text as it was sent. When that is not allowed or does not pay, the request goes unchanged."""

    _held: deque[Held] = field(default_factory=lambda: deque(maxlen=MOST_HELD), init=False)  # the newest is last

    async def prepare(self, request: Request, host: Host) -> Request:
        if not request.messages:
            return request
        given = self._sharing_memory(request)
        repaired = self._cheapest(given, host)
        if repaired is None and not self._continues_latest(given):
            # A retry or a rewrite of the newest message will start from here.
            opening = replace(given, messages=given.messages[:-1])
            self._held.append(Held(opening, opening))
        self._held.append(Held(given, repaired or given))
        return repaired or request

    def observe(self, sent: Request, reply: Reply) -> None:
        if self._held and not reply.error:
            self._held[-1].reply = reply

    def prewarmed(self, sent: Request) -> None:
        self._held.append(Held(sent, sent))

    def _sharing_memory(self, request: Request) -> Request:
        """Gives an equal request made of the objects that are held already, so that no text is kept twice."""
        messages, tools = list(request.messages), request.tools
        if self._held:
            latest = self._held[-1].given
            for index, (old, new) in enumerate(zip(latest.messages, request.messages, strict=False)):
                if old == new:
                    messages[index] = old
            if tools is not latest.tools and same_json(tools, latest.tools):
                tools = latest.tools
        return replace(request, messages=messages, tools=tools)

    def _continues_latest(self, request: Request) -> bool:
        if not self._held:
            return False
        earlier = list(self._held[-1].sent.messages)
        return list(request.messages[: len(earlier)]) == earlier

    def _cheapest(self, request: Request, host: Host) -> Request | None:
        """Gives the repaired request that leaves the server least to compute, if that is less than the client's."""
        candidates = self._candidates(request)
        if not candidates:
            return None
        in_cache = {self._held[-1], *(base for base, _ in candidates)}

        def cost_chars(prompt: Request) -> int:
            return min(uncached_chars(held, prompt) for held in in_cache)

        base, best = min(candidates, key=lambda candidate: cost_chars(candidate[1]))
        if cost_chars(best) >= cost_chars(request) or not fits_context(best, request, base, host):
            return None
        self._held.remove(base)  # a base that is in use must not be the next to go
        self._held.append(base)
        return best

    def _candidates(self, request: Request) -> list[tuple[Held, Request]]:
        """Lists the held prompts that the request can be made to extend, each with the request that does so."""
        if not self._held:
            return []
        *earlier, latest = self._held
        # A note in front of a message that keeps growing would break the very prefix that it is to save.
        note_goes_last = _has_grown(latest.given, request)
        repaired = extended(latest, request, note_goes_last)
        if repaired is not None:
            return [] if repaired == request and repaired.tools is request.tools else [(latest, repaired)]
        if _went_on(latest.given, request):
            return []  # the client took something away: the miss is paid, and the prompt is up to date again
        attempts = [(held, extended(held, request, note_goes_last)) for held in reversed(earlier)]
        return [(held, attempt) for held, attempt in attempts if attempt is not None]


def _has_grown(previous: Request, request: Request) -> bool:
    """Tells whether the newest message mostly repeats that of the previous request, as a history in one text does."""
    if len(previous.messages) != len(request.messages):
        return False
    before, after = text_of(previous.messages[-1]), text_of(request.messages[-1])
    return len(after) > len(before) and common_prefix(before, after) > len(before) / 2


def _went_on(previous: Request, request: Request) -> bool:
    """Tells whether the conversation moved past the previous request, unlike a retry or another branch."""
    newest = [fingerprint(message) for message in previous.messages[-1:]]
    return any(fingerprint(message) in newest for message in request.messages[:-1])
