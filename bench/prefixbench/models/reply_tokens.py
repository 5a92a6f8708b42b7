"""Turns a scripted reply into the tokens that a model would have written for it.

A live server holds its own reply in its cache. A replay puts these tokens there instead.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json, Message, reasoning_of, text_of, tool_result, user, without_reasoning
from prefixbench.core.prefix import Tokens, common_prefix
from prefixbench.core.requests import Request, ScriptedReply

Tokenise = Callable[[Request], Awaitable[Tokens | None]]
MOST_REMEMBERED = 4096
MOST_FRAME_TOKENS = 24  # between the end of a reply and the text of a tool result
_THINKING = re.compile(r"\A\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class ScriptTokens:
    prompt: Tokens
    reply: Tokens


@dataclass(frozen=True)
class _Frames:
    """What a template puts around a reply."""

    prompt: Tokens  # a one-word question, up to where the reply begins
    end_token: Tokens  # the model writes it last, so it never reaches the cache
    tail_tokens: int  # from that token to the end of a prompt whose last message is one word
    gap_tokens: int  # from that token to the text of the next message


class ReplyTokeniser:
    """Renders a reply inside a tiny conversation, and cuts it out again."""

    def __init__(self, tokenise: Tokenise) -> None:
        self._tokenise = tokenise
        self._frames: dict[bytes, _Frames] = {}
        self._known: dict[bytes, Tokens] = {}

    async def tokens(self, script: ScriptedReply, options: Json) -> Tokens | None:
        """Gives None where the template refuses the reply, or nothing can tokenise it."""
        key = msgspec.json.encode([script.message, options])
        if key not in self._known:
            if len(self._known) >= MOST_REMEMBERED:
                self._known.clear()
            try:
                self._known[key] = await self._as_written(script.message, options)
            except UserError:
                return None
        tokens = self._known[key]
        if script.was_cut_off:  # the last token that a model writes is never computed
            tokens = tokens[:-1]
        if script.matched_tokens is not None and script.matched_tokens < len(tokens):
            other_token = (await self._frames_for(options)).end_token
            tokens = tokens[: script.matched_tokens] + other_token + tokens[script.matched_tokens + 1 :]
        return tokens

    async def _as_written(self, reply: Message, options: Json) -> Tokens:
        rendered = await self._as_rendered(reply, options)
        reasoning, answer = _split_reasoning(reply)
        if not reasoning or rendered != await self._as_rendered(answer, options):
            return rendered
        # The template drops the reasoning, yet the model wrote it. With no closing tag, it passes as plain text.
        return await self._as_rendered({**answer, "content": f"<think>\n{reasoning}\n\n{text_of(answer)}"}, options)

    async def _as_rendered(self, reply: Message, options: Json) -> Tokens:
        frames = await self._frames_for(options)
        tokens = await self._followed_by("x", reply, options)
        start = common_prefix(frames.prompt, tokens)
        if not reply.get("tool_calls"):
            return tokens[start : len(tokens) - frames.tail_tokens]
        result_start = common_prefix(tokens, await self._followed_by("y", reply, options))
        end = tokens.rfind(frames.end_token, max(start, result_start - MOST_FRAME_TOKENS), result_start)
        if end < 0:  # this template ends a call with a token of its own
            end = result_start - frames.gap_tokens
        return tokens[start:end]

    async def _frames_for(self, options: Json) -> _Frames:
        key = msgspec.json.encode(options)
        if key not in self._frames:
            plain = await self._followed_by("x", {"role": "assistant", "content": "x"}, options)
            other_reply = await self._followed_by("x", {"role": "assistant", "content": "y"}, options)
            other_follower = await self._followed_by("y", {"role": "assistant", "content": "x"}, options)
            tail_tokens = common_prefix(plain[::-1], other_reply[::-1])
            end = len(plain) - tail_tokens
            self._frames[key] = _Frames(
                prompt=await self._prompt([user("x")], options),
                end_token=plain[end : end + 1],
                tail_tokens=tail_tokens,
                gap_tokens=common_prefix(plain, other_follower) - end,
            )
        return self._frames[key]

    async def _followed_by(self, word: str, reply: Message, options: Json) -> Tokens:
        results = [tool_result(call["id"], word) for call in reply.get("tool_calls") or ()]
        return await self._prompt([user("x"), reply, *(results or [user(word)])], options)

    async def _prompt(self, messages: list[Message], options: Json) -> Tokens:
        tokens = await self._tokenise(Request(messages, options=options))
        if not tokens:
            raise UserError("The reply cannot be tokenised.")
        return tokens


def _split_reasoning(reply: Message) -> tuple[str, Message]:
    """Gives the reasoning, from its own field or from the start of the text, and the reply without it."""
    answer = without_reasoning(reply)
    inline = _THINKING.match(text_of(reply))
    if inline:
        return inline[1].strip(), {**answer, "content": text_of(reply)[inline.end() :]}
    return reasoning_of(reply), answer
