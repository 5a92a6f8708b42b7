"""What is logged of one model call."""

import time
from collections.abc import Mapping

from prefixbench.core.messages import Json
from prefixbench.proxy.exchange import Exchange
from prefixbench.results.redaction import without_keys
from prefixbench.wire.requests.convert import session_in, session_of_cache_key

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


def log_line(exchange: Exchange, session: str | None, body: Json, server: str | None) -> Json:
    """The request stays in its own API. The response is in chat form, whatever the API."""
    reply = exchange.finish()
    return {
        "time": exchange.unix_time,
        "utc_offset_s": time.localtime(exchange.unix_time).tm_gmtoff,
        "api": exchange.api,
        "server": server,
        "conversation_id": session,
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
        "complete": reply.error is None and not reply.abandoned,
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


def named_session(headers: Mapping[str, str], body: Json) -> str | None:
    """Finds the name that the client gives its session."""
    return next(filter(None, map(headers.get, ID_HEADERS)), None) or session_in(body)


def conversation_id(headers: Mapping[str, str], body: Json) -> str | None:
    """Falls back on the cache key, which some agents set to their session, though clients may also share one."""
    return named_session(headers, body) or session_of_cache_key(body)
