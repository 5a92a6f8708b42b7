"""Finds the step that a request goes on from. In doubt it finds none, which costs a miss but mixes no texts."""

import hashlib
import secrets
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from prefixbench.core.messages import Json, Message, functions_of, text_of
from prefixbench.core.requests import Api, Request
from prefixbench.core.similarity import only_order_differs, only_values_differ, same_role
from prefixbench.proxy.log_line import named_session
from prefixbench.proxy.steps import Step, Steps
from prefixbench.wire.json_bytes import decode, encode

CLIENT_HEADERS = ("Authorization", "X-Api-Key", "Api-Key", "User-Agent")
CLIENT_FIELDS = ("model", "user", "safety_identifier", "prompt_cache_key", "cache_salt", "extra_key")
MOST_REPLIES_BACK = 8
MOST_COMPARED = 16
LEAST_UNIQUE_ID_CHARS = 16
LEAST_UNIQUE_REPLY_CHARS = 80
_SALT = secrets.token_bytes(16)


@dataclass(frozen=True)
class Client:
    """Requests of different clients never share any state."""

    digest: bytes  # of its key, among other things; the key itself is not kept
    session: str | None

    @classmethod
    def of(cls, api: Api, headers: Mapping[str, str], query: str, body: Json) -> "Client":
        metadata = body.get("metadata")
        user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
        traits = [api, query, user_id, *map(headers.get, CLIENT_HEADERS), *map(body.get, CLIENT_FIELDS)]
        return cls(hashlib.blake2b(encode(traits), key=_SALT, digest_size=16).digest(), named_session(headers, body))


@dataclass(frozen=True)
class Found:
    step: Step
    echo: Message | None  # the step's reply, as the client sent it back


def reply_mark(message: Message) -> int:
    """Gives one number to versions of a reply that differ in white space, JSON spelling, reasoning or call ids."""
    calls = [(function["name"], _spelled_alike(function["arguments"])) for function in functions_of(message)]
    return hash(("".join(text_of(message).split()), *calls))


def _spelled_alike(arguments: str) -> bytes:
    try:
        return encode(sorted(decode(arguments.encode()).items()))
    except (ValueError, AttributeError):
        return b""


def prefix_hashes(messages: Sequence[Message]) -> list[int]:
    """Gives a hash for each beginning of the messages, from the empty one to the whole."""
    return list(accumulate(messages, _chained, initial=0))


def _chained(before: int, message: Message) -> int:
    content = message.get("content")
    arguments = [function["arguments"] for function in functions_of(message)]
    return hash((before, message["role"], content if isinstance(content, str) else encode(content), *arguments))


def lineage(before: int, messages_hash: int, request: Request) -> int:
    return hash((before, messages_hash, encode(request.tools)))


def keys_of(client: Client, shown: Message) -> list[Hashable]:
    """Gives the keys under which `find` looks for a step that ended with this reply."""
    by_reply = client, reply_mark(shown)
    return [by_reply, client] if client.session else [by_reply]


def find(steps: Steps, client: Client, request: Request, hashes: list[int]) -> Found | None:
    """A request goes on from a step if it holds that step's reply, and nothing suggests another client."""
    places = [place for place, message in enumerate(request.messages) if message["role"] == "assistant"]
    for place in reversed(places[-MOST_REPLIES_BACK:]):
        echo = request.messages[place]
        candidates = steps.find((client, reply_mark(echo)))
        ids = call_ids(echo)
        with_same_ids = [step for step in candidates if step.call_ids == ids]
        candidates = with_same_ids or candidates
        before = replace(request, messages=request.messages[:place])
        fitting = [step for step in candidates if step.given_hash == hashes[place]]
        fitting = fitting or _edited(candidates, before, echo, client)
        if not fitting:
            continue
        # An equal reply may stand earlier in the same conversation too.
        superseded = {lineage for step in fitting for lineage in step.ancestors}
        fitting = [step for step in fitting if step.lineage not in superseded]
        if len({step.lineage for step in fitting}) > 1 and not client.session:
            return None
        step = next((step for step in reversed(fitting) if not step.is_continued), fitting[-1])
        return Found(step, echo if with_same_ids else None)
    # Under a session's name, a request may also hold its history in one message, or an altered reply.
    for step in reversed(steps.find(client)[-MOST_COMPARED:]):
        if len(step.given.messages) <= len(request.messages) and same_role(step.given, request):
            is_regenerated = step.given_hash == hashes[-1]
            if not is_regenerated:
                return Found(step, None)
    return None


def call_ids(message: Message) -> tuple[str, ...]:
    return tuple(call["id"] for call in message.get("tool_calls") or ())


def _edited(candidates: list[Step], before: Request, echo: Message, client: Client) -> list[Step]:
    """Gives the steps of which `before` may be an edited copy. The commoner the reply, the less may differ."""
    ids = call_ids(echo)
    has_unique_id = any(len(call_id) >= LEAST_UNIQUE_ID_CHARS for call_id in ids)
    if len(candidates) > MOST_COMPARED and not client.session:
        candidates = [step for step in candidates if step.given.messages[-1:] == before.messages[-1:]]
        if len(candidates) > MOST_COMPARED:
            return []
    is_long = len(text_of(echo)) >= LEAST_UNIQUE_REPLY_CHARS
    fitting = []
    for step in candidates[-MOST_COMPARED:]:
        if client.session or (has_unique_id and step.call_ids == ids):
            fits = True
        elif is_long:
            fits = same_role(step.given, before) and _same_question(step.given, before)
        else:
            fits = _only_values_changed(step.given.messages, before.messages)
        if fits:
            fitting.append(step)
    return fitting


def _same_question(earlier: Request, later: Request) -> bool:
    if not later.messages:
        return False
    asked, repeated = text_of(earlier.messages[-1]), text_of(later.messages[-1])
    return asked in repeated or repeated in asked or only_values_differ(asked, repeated)


def _only_values_changed(earlier: Sequence[Message], later: Sequence[Message]) -> bool:
    if len(earlier) != len(later):
        return False
    # A clock or a counter stands before the first reply. Later messages that differ belong to someone else.
    first_reply = next((place for place, each in enumerate(earlier) if each["role"] == "assistant"), len(earlier))
    for place in reversed(range(len(earlier))):
        old, new = text_of(earlier[place]), text_of(later[place])
        if old == new:
            continue
        if place >= first_reply - 1 and earlier[place]["role"] not in ("system", "developer"):
            return False
        if not (only_values_differ(old, new) or only_order_differs(old, new)):
            return False
    return True


def sharing_messages(request: Request, earlier: Request) -> Request:
    """Gives an equal request that uses the earlier one's objects, so that a conversation's text is kept once."""
    messages = list(request.messages)
    for place, (new, old) in enumerate(zip(messages, earlier.messages, strict=False)):
        if new == old:
            messages[place] = old
    tools = earlier.tools if encode(request.tools) == encode(earlier.tools) else request.tools
    return replace(request, messages=messages, tools=tools)
