"""Finds the template option that stops a rewrite, by trying it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from prefixbench.core.messages import Json
from prefixbench.core.requests import Request
from prefixbench.models.reply_tokens import Tokenise

KEEPING_OPTIONS: list[Json] = [
    {"preserve_thinking": True},
    {"clear_thinking": False},
    {"truncate_history_thinking": False},
    {"keep_past_thinking": True},
    {"drop_thinking": False},
    {"preserved_thinking": True},
    {"keep_all_reasoning": True},
    {"keep_thinking": True},
]
# These change how the model answers, so they come last. Switching reasoning off is never advised.
SWITCHES: list[Json] = [{"thinking": True}, {"enable_thinking": True}]
NO_CURE = "No known option of this template cures it: serve a copy that renders old messages as it first did."


def with_option(request: Request, option: Json) -> Request:
    earlier = request.options.get("chat_template_kwargs", {})
    return replace(request, options={**request.options, "chat_template_kwargs": earlier | option})


async def find_cure(requests: Sequence[Request], tokenise: Tokenise, template: str | None = None) -> Json | None:
    """Gives an option under which each prompt starts with the one before. `template` spares needless tries."""
    for option in (*KEEPING_OPTIONS, *SWITCHES):
        if template is not None and not any(name in template for name in option):
            continue
        prompts = [await tokenise(with_option(request, option)) for request in requests]
        if all(before and after and after.startswith(before) for before, after in pairwise(prompts)):
            return option
    return None


def cure_words(option: Json) -> str:
    advice = f"Set chat_template_kwargs to {json.dumps(option)}, which was tried and cures it."
    return f"{advice} It also switches reasoning on." if option in SWITCHES else advice
