"""What a config may say."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from prefixbench.settings import Settings
from prefixbench.workloads import React, Workload

EngineName = Literal["llamacpp", "vllm", "sglang", "llama-cpp-python", "mlx", "openai"]
Quantization = Literal["f32", "f16", "q8_0", "q4_0"]
_OUR_FLAGS = ("--host", "--port")
_SECRET_FLAGS = ("--api-key", "--admin-api-key", "--hf-token", "-hft")


class ServerConfig(Settings):
    engine: EngineName = "llamacpp"
    """With `url`, the engine is recognised from the server's answers."""
    model: str | None = None
    """A Hub id, a local folder or GGUF file, or `weightless`. With `url`, the name that the server uses."""
    context: Annotated[int, Field(ge=512)] | None = None
    """Tokens that one conversation may use."""
    slots: PositiveInt | None = None
    """Requests served at once. For llama.cpp, the default is the run's highest `load.concurrency`."""
    caching: bool = True
    """False turns prefix caching off, as a control."""
    cache_tokens: PositiveInt | None = None
    """Capacity of the cache, with all other tiers off."""
    host_cache_mib: NonNegativeInt | None = None
    """llama.cpp's cache of slot states in host memory. 0 turns it off."""
    quantization: Quantization = "q8_0"
    """Precision of a GGUF file that prefixbench converts."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's template."""
    package: str | None = None
    """The `llama-server` program to run, or the requirement or wheel URL to install for another engine."""
    args: tuple[str, ...] = ()
    """Passed to the server as they are, after prefixbench's own arguments."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """By default, a free one."""
    url: str | None = None
    """Attach to this server instead of launching one."""
    api_key_env: str = Field(default="PREFIXBENCH_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the key for `url`."""
    allow_flush: bool = False
    """Whether the cache of the server at `url` may be flushed."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Fields added to every request. A null removes the field."""
    timeout_s: PositiveFloat = 900.0
    """The longest wait for a token, or for the server to start."""

    @field_validator("engine", "quantization", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower().replace("llama.cpp", "llamacpp") if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("write it in full, like http://127.0.0.1:8000.")
        if parts.username or parts.password or parts.query:
            raise ValueError("it is saved with the run, so it may hold no password or query; set PREFIXBENCH_API_KEY.")
        return parts.geturl().rstrip("/").removesuffix("/chat/completions")

    @field_validator("args")
    @classmethod
    def _safe_args(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        for flag in (arg.split("=")[0].replace("_", "-") for arg in args):
            # argparse accepts abbreviations, such as --hos.
            if len(flag) > 3 and any(ours.startswith(flag) for ours in _OUR_FLAGS):
                raise ValueError(f"remove {flag}: launched servers listen on loopback, at server.port.")
            if flag in _SECRET_FLAGS:
                raise ValueError(f"remove {flag}: the command line is saved with the run.")
        return args


class LoadConfig(Settings):
    concurrency: PositiveInt = 1
    """Conversations in progress at once."""
    one_at_a_time: bool = False
    """The conversations in progress take turns, so the order of requests is the same in every run."""
    pin_slots: bool = False
    """Keep each conversation on one llama.cpp slot."""
    pause_s: NonNegativeFloat | Literal["scripted"] = 0.0
    """The pause before each turn after the first."""

    @property
    def overlapping(self) -> bool:
        return self.concurrency > 1 and not self.one_at_a_time


class Config(Settings):
    server: ServerConfig = ServerConfig()
    workload: Workload = React()
    strategies: list[str | dict[str, dict[str, Any] | None]] = Field(default=["correct"], min_length=1)
    """The first is the baseline."""
    load: LoadConfig = LoadConfig()
    summaries: Literal["real", "scripted"] = "real"
    """`scripted` sends and times each summary and estimator request, then uses a stand-in for its output."""
    summary_tokens: PositiveInt = 150
    """The output length of those requests when they are scripted."""
    ask_facts: bool = False
    """After timing, ask the model for each planted fact."""
    repeats: PositiveInt = 1
    """How often each arm runs, from a cold start."""
    cases: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Named sets of dotted keys, each run as an experiment of its own in the same folder."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Dotted keys, each with the values to try. All are crossed."""
    on_accelerator: dict[str, Any] = Field(default_factory=dict)
    """Dotted keys with the values that they take when the server is launched on CUDA or Apple silicon."""

    @field_validator("workload", mode="before")
    @classmethod
    def _default_kind(cls, value: object) -> object:
        if isinstance(value, dict):
            return {**value, "kind": str(value.get("kind", "react")).lower()}
        return value
