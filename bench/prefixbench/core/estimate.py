"""Estimates sizes in tokens without a tokenizer."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache

from prefixbench.core.messages import (
    Json,
    Message,
    functions_of,
    reasoning_of,
)
from prefixbench.core.requests import Request

# Scripts that are written without spaces take about a token for each sign: Thai to Myanmar, Khmer, and CJK.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff"
# Other alphabets than the Latin one have shorter tokens.
PIECE = re.compile(rf"[A-Za-z]{{1,10}}|\d|\n\s*|[{_UNSPACED}]|[^\w\s]{{1,3}}|_|[^\W\d_{_UNSPACED}]{{1,3}}")
LONG_TEXT_CHARS = 8192  # longer text is counted by sample
MESSAGE_FRAME_TOKENS = 6  # role and separators


@lru_cache(maxsize=1 << 16)
def estimate_tokens(text: str) -> int:
    """A count that needs no tokenizer, so that workloads and strategies act alike on every model."""
    if len(text) <= LONG_TEXT_CHARS:
        return PIECE.subn("", text)[1]
    sample = "".join(text[start : start + 200] for start in range(0, len(text), len(text) // 12))
    return PIECE.subn("", sample)[1] * len(text) // len(sample)


def message_tokens(message: Message) -> int:
    content = message.get("content") or ""
    total = MESSAGE_FRAME_TOKENS + estimate_tokens(reasoning_of(message))
    total += (
        estimate_tokens(content)
        if isinstance(content, str)
        else sum(estimate_tokens(p.get("text", "")) for p in content)
    )
    for function in functions_of(message):
        total += 3 * MESSAGE_FRAME_TOKENS + estimate_tokens(function["arguments"])
    return total


def tools_tokens(tools: Sequence[Json]) -> int:
    return estimate_tokens(json.dumps(tools)) if tools else 0


def request_tokens(request: Request) -> int:
    return tools_tokens(request.tools) + sum(map(message_tokens, request.messages))
