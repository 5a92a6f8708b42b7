"""What is known of llama.cpp without starting it."""

from prefixbench.engines.facts import Facts, Fixes
from prefixbench.models.dialects import Dialect
from prefixbench.wire.requests.rules import (
    Billing,
    Developer,
    MessagesRules,
    ResponsesRules,
    ResultOrder,
    Rules,
)

API_RULES = Rules(
    MessagesRules(
        system_separator="",
        billing=Billing.MADE_CONSTANT,
        thinking_separator="",
        result_order=ResultOrder.TEXT_FIRST,
        result_separator="",
        compact_arguments=True,
        obeys_tool_changes=False,
        switches_thinking=False,
    ),
    ResponsesRules(
        developer=Developer.SYSTEM,
        reasoning_sources=("content",),
        first_reasoning_part_only=True,
        keeps_custom_tools=False,
        flattens_namespaces=False,
    ),
    ignored_options=("cache_salt", "reasoning_effort"),
)
FACTS = Facts(
    name="llamacpp",
    owner="llamacpp",
    settings=("slots", "host_cache_mib", "quantization"),
    reads_gguf=True,
    dialect=Dialect(reads_reasoning_key=False, missing_description=""),
    api_rules=API_RULES,
    other_apis={"responses": ("id_slot", "cache_prompt", "ignore_eos", "tool_choice"), "messages": ()},
    fixes_length=True,
    may_truncate=False,
    takes_token_ids=True,
    output_margin_tokens=1,
    has_slots=True,
    obeys_salt=False,
    fixes=Fixes(
        counts="use a newer llama.cpp",
        caching="Start llama.cpp without --no-cache-prompt.",
        checkpoints="save states more often: lower --checkpoint-every-n-tokens and --batch-size together "
        "(--checkpoint-min-step in newer builds), with enough --ctx-checkpoints to keep them",
        checkpoint_flags=("--checkpoint-every-n-tokens", "-cpent", "--checkpoint-min-step"),
        whole_window_flag="--swa-full",
        slots="Give each conversation a slot of its own (--parallel, and id_slot to pin it), or raise --cache-ram.",
    ),
    counters={
        "uncached_tokens": "llamacpp:prompt_tokens_total",
        "cached_tokens": "llamacpp:prompt_tokens_cached_total",
        "output_tokens": "llamacpp:tokens_predicted_total",
        "prefill_s": "llamacpp:prompt_seconds_total",
    },
    gauges={"running": "llamacpp:requests_processing", "waiting": "llamacpp:requests_deferred"},
)
