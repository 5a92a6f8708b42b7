"""What is logged of one model call."""

import json
import re
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, Reply
from prefixbench.proxy.listener import MAX_BODY_BYTES
from prefixbench.results.redaction import without_keys
from prefixbench.wire.client import count_from_timings
from prefixbench.wire.stream import Stream

# Only known fields are kept: the rest of a body may hold credentials, such as LiteLLM's api_key or extra_headers.
PROMPT_FIELDS = """messages system instructions input prompt documents tools functions tool_choice function_call
response_format text output_config output_format chat_template prompt_cache_key cache_salt extra_key stop
stop_sequences""".split()
OPTION_FIELDS = """model stream n max_tokens max_completion_tokens max_output_tokens temperature top_p top_k seed
parallel_tool_calls reasoning reasoning_effort reasoning_format include_reasoning thinking think enable_thinking
thinking_budget_tokens verbosity chat_template_kwargs add_generation_prompt continue_final_message add_special_tokens
mm_processor_kwargs truncation truncate_prompt_tokens context_management previous_response_id conversation store
include cache_prompt cache_control n_cache_reuse n_keep id_slot lora lora_path prompt_logprobs echo
prompt_cache_retention data_parallel_rank routed_dp_rank session_params priority num_ctx options keep_alive""".split()
# The most specific come first: the threads of a Codex session share its session-id.
ID_HEADERS = """x-conversation-id x-session-id x-opencode-session-id x-claude-code-session-id thread-id session-id
session_id x-session-affinity""".split()
ID_FIELDS = ("conversation_id", "thread_id", "session_id")
# Claude Code puts its session in metadata.user_id, which is JSON text or ends in _session_ID.
_SESSION_IN_USER_ID = re.compile(r'(?:_session_|"session_id": ?")([\w-]+)')

Pieces = list[tuple[bytes, float]]  # each with the time of its arrival


@dataclass
class Exchange:
    """A model call as it passed through: raw bytes, which are read only after the last has been passed on."""

    api: Api
    headers: Mapping[str, str]
    body: bytes
    unix_time: float = field(default_factory=time.time)
    began_at: float = field(default_factory=time.perf_counter)
    ended_at: float = 0.0
    status: int | None = None  # None when the server gave no answer
    reply_headers: Mapping[str, str] = field(default_factory=dict)
    pieces: Pieces = field(default_factory=list)

    def read_request(self) -> Json:
        """Raises ValueError for a body that is not a JSON object."""
        text = b"".join(piece for piece, _ in _inflated([(self.body, 0)], self.headers))
        # Unlike msgspec, json reads half a surrogate pair, which an agent leaves when it cuts text inside an emoji.
        body = json.loads(text, parse_constant=lambda _: None)
        if not isinstance(body, dict):
            raise ValueError("not an object")
        return body

    def read_reply(self) -> tuple[Reply, list[str]]:
        """Gives the reply, and what is wrong with any of its counts."""
        stream = Stream(self.api)
        stream.sent_at = self.began_at
        pieces = _inflated(self.pieces, self.reply_headers)
        if self.reply_headers.get("Content-Type", "").lower().startswith("text/event-stream"):
            for piece, arrived_at in pieces:
                stream.feed(piece, arrived_at)
        else:
            stream.feed_whole(b"".join(piece for piece, _ in pieces))
        reply = stream.finish(self.ended_at)
        count_from_timings(reply)
        return reply, stream.bad_counts

    @property
    def error(self) -> str | None:
        if self.status is None:
            return "no answer"
        return None if self.status == 200 else f"HTTP {self.status}"


def log_line(exchange: Exchange, body: Json, reply: Reply, server: str | None) -> Json:
    """The request stays in its own API. The response is in chat form, whatever the API."""
    return {
        "time": exchange.unix_time,
        "utc_offset_s": time.localtime(exchange.unix_time).tm_gmtoff,
        "api": exchange.api,
        "server": server,
        "conversation_id": conversation_id(exchange.headers, body),
        "request": logged_fields(body),
        "response": {
            "id": reply.extras.get("id"),  # a later request's previous_response_id may name it
            "choices": [{"message": reply.message, "finish_reason": reply.finish_reason}],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.output_tokens,
                "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            },
        },
        "ttft_s": reply.ttft_s,
        "total_s": reply.total_s,
        "error": exchange.error,
        "complete": reply.error is None,
    }


def logged_fields(body: Json) -> Json:
    """Keeps the fields that bear on the prompt or the cache, in the order sent."""
    kept = {}
    for name, value in body.items():
        if name in PROMPT_FIELDS:
            kept[name] = value
        elif name in OPTION_FIELDS:
            kept[name] = without_keys(value)
    if isinstance(kept.get("tools"), list):
        kept["tools"] = [without_keys(tool) if _is_remote(tool) else tool for tool in kept["tools"]]
    return kept


def _is_remote(tool: object) -> bool:
    """An MCP tool carries the credentials with which the server is to call it."""
    return isinstance(tool, dict) and tool.get("type") == "mcp"


def conversation_id(headers: Mapping[str, str], body: Json) -> str | None:
    """Finds the name that the client gives its session."""
    names = [headers.get(header) for header in ID_HEADERS]
    for place in (body, body.get("metadata"), body.get("client_metadata")):
        if isinstance(place, dict):
            names += [place.get(key) for key in ID_FIELDS]
            if found := _SESSION_IN_USER_ID.search(str(place.get("user_id"))):
                names.append(found[1])
    names.append(body.get("prompt_cache_key"))
    return next((str(name) for name in names if isinstance(name, str | int) and name != ""), None)


def _inflated(pieces: Pieces, headers: Mapping[str, str]) -> Pieces:
    if headers.get("Content-Encoding", "").lower() not in ("gzip", "deflate"):
        return pieces
    inflater = zlib.decompressobj(wbits=47)
    try:
        return [(inflater.decompress(piece, MAX_BODY_BYTES), arrived_at) for piece, arrived_at in pieces]
    except zlib.error:
        return []
