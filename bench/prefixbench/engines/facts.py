"""What is known of an engine without starting it. The defaults suit an unknown server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

from prefixbench.core.engine_names import ANY_ENGINE, ENGINE_NAMES, part_module
from prefixbench.core.requests import Api
from prefixbench.models.dialects import Dialect
from prefixbench.wire.requests.rules import (
    AS_SENT,
    Rules,
)

SAVES_MORE_STATES = "saves_more_states"  # the key in a server's `details` that says if `Fixes.checkpoints` is followed


@dataclass(frozen=True)
class Fixes:
    """The engine's own settings that mend each kind of loss."""

    counts: str = (
        "look for a setting that reports them (behind a gateway, vLLM needs --enable-prompt-tokens-details, "
        "and SGLang --enable-cache-report)"
    )
    context: str = "raise its context"
    tools: str = "give it a chat template that renders tools"
    caching: str = "Turn prefix caching on."
    blocks: str = "use smaller blocks"
    checkpoints: str = (
        "save more states: --ctx-checkpoints on llama.cpp, --prefix-cache-retention-interval on vLLM, "
        "--hybrid-cache-checkpoints-level on SGLang"
    )
    checkpoint_flags: tuple[str, ...] = ()  # with one of these set, that advice has been followed
    checkpoint_value: str | None = None  # if only this value of the flag counts
    whole_window_flag: str | None = None  # it makes a sliding-window model cache like a plain one
    slots: str = "Give the server more slots or more cache RAM (on llama.cpp, --parallel and --cache-ram)."


@dataclass(frozen=True)
class Facts:
    name: str
    owner: str | None = None  # `owned_by` in the server's model list
    greeting: str | None = None  # its root page, where the model list does not tell
    served_name: str = "prefixbench"  # the model's name on a server that we launch
    settings: tuple[str, ...] = ()  # the engine-specific keys of `server` that apply
    reads_gguf: bool = False
    ranked_on_cpu: bool = True

    dialect: Dialect = field(default_factory=Dialect)
    api_rules: Rules = AS_SENT  # how it turns a Responses or Messages request into chat messages
    # The APIs other than chat that it has, each with the fields of `CONTROL_FIELDS` that it obeys there.
    other_apis: Mapping[Api, tuple[str, ...]] = field(default_factory=dict)
    fixes_length: bool = False  # it generates exactly `max_tokens` when asked to
    may_truncate: bool = True  # it may cut a long prompt and still answer 200
    drops_messages: bool = False  # it cuts a long prompt by leaving out whole old messages
    takes_token_ids: bool = False  # as the prompt of a completion
    output_margin_tokens: int = 0  # part of the context that it keeps to itself
    omits_zero_in_apis: tuple[Api, ...] = ()  # these leave the cached count out on a miss

    has_slots: bool = False  # a request can name its slot
    holds_few_prompts: bool = True  # so one other request may displace a conversation
    obeys_salt: bool = True
    fixes: Fixes = Fixes()

    counters: Mapping[str, str] = field(default_factory=dict)  # common name → the server's series
    gauges: Mapping[str, str] = field(default_factory=dict)
    counter_delay_s: float = 0.0  # after a request has ended
    omits_zero_series: bool = False  # a series appears only when it first moves


@cache
def facts_of(engine: str | None) -> Facts:
    """Gives the facts of an engine. An unknown one gets those that suit any server."""
    known = engine if engine and engine in ENGINE_NAMES else ANY_ENGINE
    facts: Facts = import_module(part_module(known, "facts")).FACTS
    return facts
