"""A whole config: its servers, workload, strategies, load and sweep."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    field_validator,
)

from prefixbench.config.base import Settings
from prefixbench.config.load import LoadConfig
from prefixbench.config.server import ServerConfig
from prefixbench.workloads import React, Workload


class Config(Settings):
    server: ServerConfig = ServerConfig()
    workload: Workload = React()
    strategies: list[str | dict[str, dict[str, Any] | None]] = Field(default=["correct"], min_length=1)
    """The first is the baseline."""
    load: LoadConfig = LoadConfig()
    summaries: Literal["real", "scripted"] = "real"
    """`scripted` sends and times each summary and estimator request, then uses a stand-in for its output."""
    summary_tokens: Annotated[int, Field(ge=1, le=2_000_000)] = 150
    """The output length of those requests when they are scripted."""
    ask_facts: bool = False
    """After timing, ask the model for each planted fact."""
    ledger: bool = True
    """After each arm, account for its uncached tokens."""
    repeats: Annotated[int, Field(ge=1, le=1000)] = 1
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
            return {**value, "kind": str(value.get("kind", "log" if "path" in value else "react")).lower()}
        return value


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    # Keys that the validators above fill in or rearrange.
    schema["properties"]["workload"] = {"anyOf": schema["properties"]["workload"]["oneOf"]}
    schema["$defs"]["ServerConfig"]["properties"]["url"]["anyOf"].append({"type": "array", "items": {"type": "string"}})
    schema["$defs"]["ServerConfig"]["properties"]["args"]["items"] = {"type": ["string", "number"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
