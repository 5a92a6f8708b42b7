"""Requests to a model, and what comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from prefixbench.core.messages import Json, Message, assistant

Kind = Literal["turn", "summary", "estimator", "recovery", "prewarm", "probe", "side", "auxiliary"]
CacheUse = Literal["use", "bypass", "wrong_slot"]
Api = Literal["chat", "responses", "messages"]


@dataclass(frozen=True, slots=True)
class Request:
    """What is sent to the model. Its messages are shared with the script: copy one before changing it."""

    messages: Sequence[Message]
    tools: Sequence[Json] = ()
    max_tokens: int = 1
    fixed_length: bool = True  # generate exactly `max_tokens`, where the server can
    json_reply: bool = False
    cache: CacheUse = "use"
    options: Json = field(default_factory=dict)  # other body fields that shape the prompt

    def generating(self, tokens: int) -> "Request":
        """The same prompt, with exactly this many output tokens."""
        return replace(self, max_tokens=tokens, fixed_length=True, json_reply=False)


@dataclass(slots=True)
class Reply:
    """What came back. A count that the server did not report is None."""

    message: Message = field(default_factory=assistant)
    finish_reason: str | None = None
    error: str | None = None
    http_status: int | None = None  # of a request that the server refused
    server_lost: bool = False  # it hung or is gone, so later requests are pointless
    abandoned: bool = False  # closed early, because the pause that it ran in was over
    scripted: bool = False  # the message is a stand-in for what the model wrote
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    ttft_s: float | None = None
    first_chunk_s: float | None = None
    total_s: float | None = None
    queue_s: float | None = None  # these three are the server's own times
    prefill_s: float | None = None
    decode_s: float | None = None
    slot: int | None = None
    replica: int | None = None
    extras: Json = field(default_factory=dict)  # the stream's other top-level fields
    script_cached: bool = False  # the cache now holds the scripted reply, as if the model had written it
    script_tokens: int | None = None  # the length of that reply
    script_s: float = 0.0  # the time that putting it there took, which no arm pays for
    rate_limits: int = 0  # how often the server answered 429 before it took the request
    rate_limit_s: float = 0.0  # the time that this took, which no arm pays for
    starts_in_thought: bool = False  # the prompt ended with an opening tag, so the text begins as reasoning
    api: Api = "chat"  # in which it was asked for
    why_chat: str | None = None  # why a request that was logged in another API was sent in chat form


@dataclass(frozen=True, slots=True)
class ScriptedReply:
    """The reply that a replay goes on with, whatever the model writes."""

    message: Message
    was_cut_off: bool = False  # at the output limit, so it has no end token
    output_tokens: int | None = None  # as its log counted them
    matched_tokens: int | None = None  # set where the log shows that only its start matched what the model wrote


@dataclass(frozen=True, slots=True)
class Original:
    """A request as its client wrote it, in an API other than chat."""

    api: Api
    body: Json


@dataclass(frozen=True, slots=True)
class Route:
    """How a request travels, apart from what it says."""

    conversation: str = ""
    slot: int | None = None  # the llama.cpp slot to pin it to
    abandon: Callable[[], bool] | None = None  # asked after each token
    script: ScriptedReply | None = None  # the reply to leave in the cache, in place of what the model writes
    original: Original | None = None  # it is sent in place of the chat form, where the server can take it


@dataclass(slots=True)
class Call:
    """A request that was really sent, from a log or a run, and what is known of its reply."""

    conversation: str
    request: Request
    reply: Reply
    sent_s: float | None = None
    kind: Kind = "turn"
    model: str = ""  # with the options that make a server load it anew
    pause_s: float | None = None  # before it, where a log gives that instead of times
    branched_from: Request | None = None  # on the first call of a conversation that forks another
    api: Api = "chat"  # the API that the client spoke; `request` is always in chat form
    server: str | None = None  # the engine that answered, where it is known
    body: Json | None = None  # what the client sent, for the APIs other than chat; its parts are shared between calls
    utc_offset_s: float | None = None  # of the machine that recorded it, which tells where its midnight falls
