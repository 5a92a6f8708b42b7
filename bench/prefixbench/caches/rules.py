"""The cache rules that differ between versions of a server."""

import re
from dataclasses import dataclass

from prefixbench.caches.checkpoints import Checkpoints
from prefixbench.caches.current_checkpoints import CurrentCheckpoints
from prefixbench.core.errors import UserError


@dataclass(frozen=True)
class Rules:
    version: str
    was_run: bool  # checked against a running server, and not only read in its source


@dataclass(frozen=True)
class VllmRules(Rules):
    gpu_block_tokens: int
    saves_prompt_end: bool  # as well as the point one token before it
    saves_output_state: bool  # at the last block boundary that a finished request's output crossed
    recent_states: int | None  # a conversation's states beyond this many are the first to be evicted


@dataclass(frozen=True)
class LlamaCppRules(Rules):
    spacing_flags: tuple[str, ...]
    checkpoints: type[Checkpoints]
    saves_idle_slots: bool  # to the host cache, at each request


VLLM_0_32 = VllmRules(
    "vLLM 0.32", was_run=True, gpu_block_tokens=16, saves_prompt_end=False, saves_output_state=False, recent_states=None
)
VLLM_0_36 = VllmRules(
    "vLLM 0.36", was_run=False, gpu_block_tokens=64, saves_prompt_end=True, saves_output_state=True, recent_states=2
)
LLAMACPP_B9222 = LlamaCppRules(
    "llama.cpp b9222",
    was_run=True,
    spacing_flags=("--checkpoint-every-n-tokens", "-cpent"),
    checkpoints=Checkpoints,
    saves_idle_slots=False,
)
LLAMACPP_CURRENT = LlamaCppRules(
    "current llama.cpp",
    was_run=True,
    spacing_flags=("--checkpoint-min-step",),
    checkpoints=CurrentCheckpoints,
    saves_idle_slots=True,
)
VLLM_OFFLOAD = Rules("vLLM's offload tier", was_run=False)
SGLANG_OFFLOAD = Rules("SGLang's hierarchical cache", was_run=False)
SGLANG_VERSION = "SGLang 1.0.1"
SGLANG_WINDOW = Rules(SGLANG_VERSION, was_run=True)
SGLANG_RECURRENT = Rules(SGLANG_VERSION, was_run=False)


def vllm_rules(version: str | None) -> VllmRules:
    """Chooses by a version such as `0.32.0+cpu`. None gets the newest rules."""
    if version is None:
        return VLLM_0_36
    found = re.search(r"(\d+)\.(\d+)", version)
    if not found:
        raise UserError(f"'{version}' is not a version of vLLM: write server.version like 0.32.0.")
    return VLLM_0_32 if (int(found[1]), int(found[2])) <= (0, 32) else VLLM_0_36


def llamacpp_rules(version: str | None) -> LlamaCppRules:
    """Chooses by a build such as `b9222-3c585b3`, or a conda package's name. None gets the newest rules."""
    # A build from an archive or a shallow clone cannot count its commits, and calls itself b0 or b1.
    if version is None or version.startswith(("b0-", "b1-")):
        return LLAMACPP_CURRENT
    found = re.search(r"(?:^|\bb|llama\.cpp-)(\d{4,})", version.lower())
    if not found:
        raise UserError(f"'{version}' is not a build of llama.cpp: write server.version like b9222.")
    return LLAMACPP_B9222 if int(found[1]) <= 9222 else LLAMACPP_CURRENT
