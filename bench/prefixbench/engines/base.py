"""What differs between servers. The base class is any OpenAI-compatible one."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from prefixbench.caches import CacheModel
from prefixbench.config.server import ServerConfig
from prefixbench.core import hardware
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.engines.command import Command
from prefixbench.engines.metrics import Sample, total
from prefixbench.models import Model, default_model, find_model, template_file
from prefixbench.models.prompter import Dialect, Prompter
from prefixbench.models.tokenizer import load_tokenizer
from prefixbench.wire.client import Client
from prefixbench.wire.usage import read_usage

Reset = Literal["flush", "salt", "restart", "nonce"]
SERVED_NAME = "prefixbench"
CACHE_FIELDS = ("model", "cache_salt", "extra_key", "lora", "lora_path")  # they decide which cache a request uses
UNLIMITED_TOKENS = 1 << 40
DEFAULT_CONTEXT = {"cpu": 8192, "cuda": 32_768, "metal": 32_768}


@dataclass
class Resolved:
    """What the running server says of itself. None is unknown."""

    version: str | None = None
    context: int | None = None
    block_tokens: int | None = None
    cache_tokens: int | None = None
    slots: int | None = None
    caching: bool | None = None
    precision: str | None = None
    details: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Engine:
    name: ClassVar[str] = "openai"
    owner: ClassVar[str | None] = None  # `owned_by` in the server's model list
    reads_gguf: ClassVar[bool] = False
    has_slots: ClassVar[bool] = False
    fixes_length: ClassVar[bool] = False  # it generates exactly `max_tokens` when asked to
    may_truncate: ClassVar[bool] = True  # it may cut a long prompt and still answer 200
    dialect: ClassVar[Dialect] = Dialect()
    takes_token_ids: ClassVar[bool] = False  # as the prompt of a completion
    counter_delay_s: ClassVar[float] = 0.0  # after a request has ended
    ranked_on_cpu: ClassVar[bool] = True
    output_margin_tokens: ClassVar[int] = 0  # part of the context that it keeps to itself
    count_fix: ClassVar[str] = "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report"
    ready_path: ClassVar[str] = "/health"
    counters: ClassVar[dict[str, str]] = {}  # common name → the server's series
    gauges: ClassVar[dict[str, str]] = {}
    settings: ClassVar[tuple[str, ...]] = ()  # the engine-specific keys of `server` that apply

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.device = hardware.device()
        self.served_name = SERVED_NAME
        self.replica = 0
        self.log: Path | None = None  # of a launched server

    @cached_property
    def model(self) -> Model:
        return find_model(self.config.model or default_model(self.reads_gguf))

    @cached_property
    def template_file(self) -> Path | None:
        return template_file(self.config.chat_template, self.model)

    @property
    def template(self) -> str:
        return self.template_file.read_text(encoding="utf-8-sig") if self.template_file else self.model.own_template

    @cached_property
    def prompter(self) -> Prompter | None:
        """None where the tokenizer is not at hand."""
        if self.config.url or not self.template or not self.model.has_tokenizer:
            return None
        return Prompter.of_model(self.model, self.template, self.dialect)

    @property
    def replicas(self) -> int:
        return len(self.config.members())

    @property
    def replica_name(self) -> str:
        """The model name in this replica's replies, which tells it apart behind a router."""
        return self.served_name if self.replicas == 1 else f"{self.served_name}-{self.replica}"

    def own_gpus(self) -> dict[str, str]:
        """Replicas divide the GPUs among them, or share them if there are too few."""
        ids = hardware.gpu_ids()
        if self.replicas == 1 or not ids:
            return {}
        each = max(1, len(ids) // self.replicas)
        first = self.replica * each % len(ids)
        return {"CUDA_VISIBLE_DEVICES": ",".join(ids[first : first + each])}

    @property
    def gpu_memory_share(self) -> float | None:
        """Set only where replicas share a GPU."""
        sharers = -(-self.replicas // len(hardware.gpu_ids())) if self.device == "cuda" else 1
        return round(0.85 / sharers, 2) if sharers > 1 else None

    @property
    def cpu_threads(self) -> int | None:
        """Set only where replicas share the CPU."""
        return max(1, hardware.cores() // self.replicas) if self.replicas > 1 and self.device == "cpu" else None

    @cached_property
    def context(self) -> int:
        """The context to launch with."""
        limit, wanted = self.model.context_tokens, self.config.context
        if limit and wanted and wanted > limit:
            raise UserError(f"{self.model.name} holds {limit:,} tokens, not {wanted:,}: lower server.context.")
        default = DEFAULT_CONTEXT[self.device]
        return wanted or min(default, limit or default, self.config.cache_tokens or default)

    def check(self) -> None:
        """Refuses settings that cannot work, before anything is installed or started."""
        for key in ("slots", "host_cache_mib", "quantization"):
            if key not in self.settings and getattr(self.config, key) != ServerConfig.model_fields[key].default:
                raise UserError(f"server.{key} does not apply to {self.name}: remove it.")
        if self.context > (self.config.cache_tokens or self.context):
            raise UserError(
                "The cache must hold one whole context: raise server.cache_tokens, or lower server.context."
            )

    def check_launch(self) -> None:
        """Refuses a launch that this machine cannot do."""

    def command(self, port: int, scratch: Path) -> Command:
        """Installs what is missing. The user's `args` are added afterwards."""
        raise UserError("The engine 'openai' cannot be launched: give its server.url.")

    async def ready(self, client: Client) -> bool:
        return await client.call(self.ready_path) is not None

    async def wants_relaunch(self, client: Client) -> bool:
        """True when a look at the running server has changed `command`."""
        return False

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        """`listing` is the model's entry in /v1/models."""
        return Resolved(context=listing.get("max_model_len"))

    def cache_model(self) -> tuple[CacheModel, Resolved]:
        """An empty cache for `simulate`, with the settings that a launch on this machine would have."""
        raise UserError(f"There is no cache model of {self.name}: simulate llamacpp, vllm or sglang.")

    def resets(self) -> tuple[Reset, ...]:
        """Ways to a cold cache on a launched server, best first."""
        return ("restart",)

    async def flush(self, client: Client) -> bool:
        return False

    def body(self, request: Request) -> Json:
        if request.max_tokens < self.least_output_tokens:
            request = request.generating(self.least_output_tokens)
        body = {
            **request.options,
            "model": self.served_name,
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.tools:
            body["tools"] = request.tools
        else:
            body.pop("tool_choice", None)
        if request.json_reply:
            body["response_format"] = {"type": "json_object"}
        if self.fixes_length and request.fixed_length and request.max_tokens > 1:
            body["ignore_eos"] = True
        return body

    def bypass_fields(self) -> Json:
        """Fields that make one request miss the cache. With none, it gets a nonce."""
        return {"cache_salt": secrets.token_hex(8)} if "salt" in self.resets() and self.log else {}

    def slot_fields(self, slot: int) -> Json:
        return {}

    async def chat(self, client: Client, body: Json) -> Reply:
        """Sends one request, and adds what only this engine reports."""
        return await client.chat(body)

    @property
    def can_prefill(self) -> bool:
        return self.takes_token_ids or self.prompter is not None

    async def prefill(self, client: Client, tokens: Tokens, turn_body: Json, served: Reply) -> Reply:
        """Puts exactly these tokens into the cache, on top of the turn that `served` answered."""
        answer = await client.json(f"{client.api}/completions", self.prefill_body(tokens, turn_body))
        reply = Reply()
        try:
            reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = read_usage(answer.get("usage") or {})
        except ValueError as error:
            reply.error = str(error)
        if reply.prompt_tokens != len(tokens):
            reply.error = "the server refused the tokens, or read them differently"
        return reply

    def prefill_body(self, tokens: Tokens, turn_body: Json) -> Json:
        ids = list(map(ord, tokens))
        prompt = ids if self.takes_token_ids else self._tokenizer.decode(ids, skip_special_tokens=False)
        same_cache = {key: turn_body[key] for key in CACHE_FIELDS if turn_body.get(key) is not None}
        return {**same_cache, "prompt": prompt, "max_tokens": 1, "temperature": 0}

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.model, self.dialect.uses_transformers)

    @property
    def least_output_tokens(self) -> int:
        return 1

    async def token_ids(self, client: Client, body: Json) -> list[int] | None:
        """The server's own tokens of the rendered prompt, where it offers them."""
        return None

    def read_counters(self, samples: list[Sample]) -> dict[str, float | None]:
        return {common: total(samples, series) for common, series in (self.counters | self.gauges).items()}

    def user_value(self, *flags: str) -> str | None:
        """The last value that the user's `args` give to one of these flags."""
        words = [word for arg in self.config.args for word in arg.split("=", 1)]
        values = [value for flag, value in zip(words, [*words[1:], ""], strict=False) if flag in flags]
        return values[-1] if values else None

    def user_number(self, *flags: str) -> float | None:
        value = self.user_value(*flags)
        try:
            return None if value is None else float(value)
        except ValueError:
            raise UserError(f"In server.args, {flags[0]} needs a number.") from None


def flags(**options: object) -> list[str]:
    """`a_b=1` gives `--a-b 1`, True gives the bare flag, and None or False nothing."""
    argv = []
    for name, value in options.items():
        if value is not None and value is not False:
            argv += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return argv


def by_template(template: str, choices: Iterable[tuple[str, str]]) -> str | None:
    """The first choice whose pattern is in the chat template."""
    return next((choice for pattern, choice in choices if re.search(pattern, template, re.DOTALL)), None)


def seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
