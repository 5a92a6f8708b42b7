"""The made-up conversations with which a server or a chat template is tried, before a run and by `check`."""

from dataclasses import replace
from http import HTTPStatus

from prefixbench.core.errors import UserError
from prefixbench.core.messages import Message, assistant, function_tool, system_message, tool_call, tool_result, user
from prefixbench.core.requests import Reply, Request
from prefixbench.core.writer import Writer

# What can match by chance: a nonce's first digits, and the tool name before it.
CHANCE_TOKENS = 16
# Hybrid models cache in blocks of hundreds of tokens, and hosted APIs from 1,024 on.
LARGE_BLOCK_PROBE_TOKENS = 1400
SIDE_CALL_TOKENS = 100
LATE_SYSTEM_TEXT = "From now on, change no file without asking first."


def is_hit(cold: Reply, warm: Reply) -> bool:
    """Tells whether the second reply counts more cached tokens than the template's preamble explains."""
    return (warm.cached_tokens or 0) > (cold.cached_tokens or 0) + 2 * CHANCE_TOKENS


def require_key(reply: Reply, api_key_env: str) -> None:
    if reply.http_status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise UserError(f"The server wants a key ({reply.error}): set {api_key_env}.")


def extended(request: Request, *messages: Message) -> Request:
    return replace(request, messages=[*request.messages, *messages])


class Probes:
    """Writes requests. Each step adds new text to the request that it is given, so no prompt comes twice."""

    def __init__(self, seed: int | str, has_tools: bool = True, has_system: bool = True) -> None:
        self._writer = Writer(seed)
        self.has_tools, self.has_system = has_tools, has_system

    def opening(self, tokens: int, first_word: str | None = None) -> Request:
        """Starts a conversation. Its system text and its tool both begin with a nonce, as either may come first."""
        writer = self._writer
        word = first_word or writer.noun()
        name, nonce = f"{word}_{writer.hex(6)}", f"{word} {writer.hex(8)}"
        tool = function_tool(name, writer.sentence(), {"query": {"type": "string", "description": "Words."}}, ["query"])
        rules, task = f"{nonce}. {writer.prose(tokens // 4)}", writer.prose(tokens * 3 // 4)
        messages = [system_message(rules), user(task)] if self.has_system else [user(f"{rules} {task}")]
        return Request(messages, [tool] if self.has_tools else [])

    def side_call(self) -> Request:
        """Gives a short, unrelated request, like the one with which an agent asks for a title."""
        return replace(self.opening(SIDE_CALL_TOKENS), tools=[])

    def answer(self, with_reasoning: bool = False) -> Message:
        return self._reasoned(assistant(self._writer.sentence()), with_reasoning)

    def next_turn(self, request: Request, reply: Message | None = None, tokens: int = 1) -> Request:
        """Adds a reply, and a user's message of about `tokens`, which is at least one sentence."""
        return extended(request, reply or self.answer(), user(self._writer.prose(tokens)))

    def tool_step(self, request: Request, result_tokens: int = 1, with_reasoning: bool = True) -> Request:
        writer = self._writer
        call_id = writer.hex(9)  # Mistral's templates take no other length
        call = tool_call(call_id, request.tools[0]["function"]["name"], {"query": writer.noun()})
        result = tool_result(call_id, writer.prose(result_tokens))
        return extended(request, self._reasoned(call, with_reasoning), result)

    def late_system(self, request: Request) -> Request:
        return extended(request, self.answer(), system_message(LATE_SYSTEM_TEXT), user(self._writer.sentence()))

    def fork(self, opening: Request) -> Request:
        """Keeps about the first half of an opening, and goes on differently."""
        task = str(opening.messages[-1]["content"])
        kept = task[: task.rfind(" ", 0, len(task) // 3)]
        return replace(opening, messages=[*opening.messages[:-1], user(f"{kept} Stop. {self._writer.sentence()}")])

    def _reasoned(self, reply: Message, with_reasoning: bool) -> Message:
        if not with_reasoning:
            return reply
        thought = self._writer.sentence()
        return {**reply, "reasoning_content": thought, "reasoning": thought}  # servers differ in which they read
