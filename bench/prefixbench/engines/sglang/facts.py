"""What is known of SGLang without starting it."""

from prefixbench.engines.facts import Facts, Fixes
from prefixbench.models.dialects import Dialect
from prefixbench.wire.requests.rules import (
    Developer,
    LateSystem,
    MessagesRules,
    ResponsesRules,
    Rules,
)

API_RULES = Rules(
    MessagesRules(
        late_system=LateSystem.PREVIOUS_MESSAGE,
        obeys_clear_at=True,
        result_separator=None,
        ascii_arguments=True,
        keeps_server_tools=False,
    ),
    ResponsesRules(
        developer=Developer.LABELLED_SYSTEM,
        reasoning_sources=("summary", "content"),
        result_separator="",
        describes_grammar=True,
        flattens_namespaces=False,
    ),
    checks_late_system_is_shown=True,
)
FACTS = Facts(
    name="sglang",
    owner="sglang",
    settings=("slots",),
    ranked_on_cpu=False,
    dialect=Dialect(
        part_separator=" ",
        reads_reasoning_key=False,
        rebuilds_tools=False,
        obeys_tool_choice=True,
        uses_transformers=True,
    ),
    api_rules=API_RULES,
    other_apis={"responses": ("cache_salt",), "messages": ("cache_salt",)},
    omits_zero_in_apis=("messages",),
    fixes_length=True,
    may_truncate=False,
    takes_token_ids=True,
    output_margin_tokens=6,
    holds_few_prompts=False,
    fixes=Fixes(
        counts="start it with --enable-cache-report",
        caching="Start SGLang without --disable-radix-cache.",
        blocks="lower --page-size",
        checkpoints="keep more states with --hybrid-cache-checkpoints-level 3",
        checkpoint_flags=("--hybrid-cache-checkpoints-level",),
        checkpoint_value="3",
        whole_window_flag="--disable-hybrid-swa-memory",
    ),
    counters={
        "prompt_tokens": "sglang:prompt_tokens_total",
        "cached_tokens": "sglang:cached_tokens_total",
        "output_tokens": "sglang:generation_tokens_total",
        "requests": "sglang:num_requests_total",
        "preemptions": "sglang:num_retracted_requests_total",
        "evicted_tokens": "sglang:evicted_tokens_total",
        "queue_s": "sglang:queue_time_seconds_sum",
    },
    gauges={"running": "sglang:num_running_reqs", "waiting": "sglang:num_queue_reqs"},
    counter_delay_s=0.05,
    omits_zero_series=True,
)
