"""What is known of vLLM without starting it."""

from prefixbench.engines.facts import Facts, Fixes
from prefixbench.models.dialects import Dialect
from prefixbench.wire.requests.rules import (
    Billing,
    Developer,
    LateSystem,
    MessagesRules,
    ResponsesRules,
    ResultOrder,
    Rules,
)

API_RULES = Rules(
    MessagesRules(
        system_separator="",
        billing=Billing.DROPPED,
        late_system=LateSystem.TOP,
        thinking_separator="",
        result_order=ResultOrder.RESULTS_FIRST,
        result_images_apart=True,
        ascii_arguments=True,
        effort_without_thinking="none",
        switches_thinking=False,
    ),
    ResponsesRules(
        developer=Developer.SYSTEM_AT_TOP,
        first_reasoning_part_only=True,
        first_reply_part_only=True,
        joins_replies=False,
        effort_switches_thinking=True,
    ),
    reasoning_key="reasoning",
)
FACTS = Facts(
    name="vllm",
    owner="vllm",
    settings=("slots",),
    ranked_on_cpu=False,
    dialect=Dialect(uses_transformers=True),
    api_rules=API_RULES,
    other_apis={"responses": ("cache_salt", "ignore_eos", "tool_choice"), "messages": ("cache_salt",)},
    fixes_length=True,
    may_truncate=False,
    takes_token_ids=True,
    holds_few_prompts=False,
    fixes=Fixes(
        counts="start it with --enable-prompt-tokens-details",
        context="raise its --max-model-len",
        caching="Start vLLM with --enable-prefix-caching.",
        blocks="lower --block-size (a model with recurrent layers sets its own, so try --prefix-match-unit there)",
        checkpoints="keep more states with --prefix-cache-retention-interval None",
        checkpoint_flags=("--prefix-cache-retention-interval",),
        checkpoint_value="None",
    ),
    counters={
        "prompt_tokens": "vllm:prompt_tokens_total",
        "cached_tokens": "vllm:prompt_tokens_cached_total",
        "output_tokens": "vllm:generation_tokens_total",
        "requests": "vllm:request_success_total",
        "preemptions": "vllm:num_preemptions_total",
        "queue_s": "vllm:request_queue_time_seconds_sum",
        "prefill_s": "vllm:request_prefill_time_seconds_sum",
    },
    gauges={"running": "vllm:num_requests_running", "waiting": "vllm:num_requests_waiting"},
    counter_delay_s=0.05,
)
