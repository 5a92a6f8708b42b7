"""Plays the cases on a server. Most of them go on with one conversation, so that few tokens are computed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from prefixbench.checker.other_apis import body_in
from prefixbench.checker.prober import LEAST_TOKENS, Prober, RefusedError, Sent
from prefixbench.checker.result import Name
from prefixbench.checker.template_cases import LOOP_SHARE
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import reasoning_of, text_of
from prefixbench.core.prefix import common_prefix
from prefixbench.core.requests import Api, Request

REPLY_TOKENS = 16
LEAST_LOOP_TOKENS = 160
# llama.cpp keeps about 1,500 tokens beyond a window, so only a fork in a prompt this long must roll a state back.
FORK_TOKENS = 3000


@dataclass(frozen=True)
class Step:
    """A request, and the earlier one whose tokens it should find in the cache."""

    earlier: Sent
    sent: Sent
    shared_tokens: int  # what the two would share if the template rewrote nothing


class Player:
    _last: Sent  # the conversation's latest request, from `start` on

    def __init__(self, prober: Prober, tokens: int) -> None:
        """`tokens` is the size of a conversation's opening."""
        self._prober, self._probes, self._tokens = prober, prober.probes, tokens
        self.tools_refusal: str | None = None

    async def start(self) -> None:
        """Opens the conversation, with a tool if the server takes one."""
        self._probes.has_tools = True
        try:
            self._last = await self._prober.open(self._tokens)
        except RefusedError as refusal:
            self._probes.has_tools, self.tools_refusal = False, str(refusal)
            self._last = await self._prober.open(self._tokens)

    def plays(self) -> dict[Name, Callable[[], Awaitable[list[Step]]]]:
        """Gives the cases in the order in which to play them. Each can be played again."""
        return {
            Name.GROWING_CONVERSATION: self._growing_conversation,
            Name.OWN_REPLY: self._own_reply,
            Name.TOOL_LOOP: self._tool_loop,
            Name.TURN_AFTER_REASONING: self._turn_after_reasoning,
            Name.SIDE_CALL: self._side_call,
            Name.TWO_CONVERSATIONS: self._two_conversations,
            Name.LATE_SYSTEM_MESSAGE: self._late_system_message,
            Name.FORK: self._fork,
            Name.MESSAGES_API: lambda: self._other_api("messages"),
            Name.RESPONSES_API: lambda: self._other_api("responses"),
        }

    async def make_room(self) -> None:
        """Starts the conversation anew if one more case might outgrow the context."""
        if self._last.prompt_tokens + self._loop_tokens + LEAST_TOKENS > 0.9 * self._prober.context_tokens:
            self._last = await self._prober.open(self._tokens)

    @property
    def _loop_tokens(self) -> int:
        return max(LEAST_LOOP_TOKENS, int(LOOP_SHARE * self._tokens))

    async def _go_on(self, request: Request, output_tokens: int = 1) -> Step:
        earlier = self._last
        self._last = await self._prober.send(request.generating(output_tokens))
        return Step(earlier, self._last, earlier.prompt_tokens)

    async def _next_turn(self, output_tokens: int = 1) -> Step:
        return await self._go_on(self._probes.next_turn(self._last.request), output_tokens)

    async def _growing_conversation(self) -> list[Step]:
        return [await self._next_turn(), await self._next_turn()]

    async def _own_reply(self) -> list[Step]:
        await self._next_turn(REPLY_TOKENS)
        reply = self._last.reply
        message = reply.message
        if message.get("tool_calls") or not (text_of(message) or reasoning_of(message)):
            # A call that was cut off, or an empty reply, cannot be sent back. The state must roll back all the same.
            return [await self._next_turn()]
        if thought := reasoning_of(message):
            message = {**message, "reasoning_content": thought, "reasoning": thought}
        step = await self._go_on(self._probes.next_turn(self._last.request, message))
        computed_tokens = (reply.output_tokens or 1) - 1  # the last token of a reply never reaches the cache
        return [replace(step, shared_tokens=step.shared_tokens + computed_tokens)]

    async def _tool_loop(self) -> list[Step]:
        return [await self._go_on(self._probes.tool_step(self._last.request)) for _ in range(2)]

    async def _turn_after_reasoning(self) -> list[Step]:
        await self._go_on(self._probes.tool_step(self._last.request, self._prober.text_tokens(self._loop_tokens)))
        return [await self._go_on(self._probes.next_turn(self._last.request, self._probes.answer(with_reasoning=True)))]

    async def _side_call(self) -> list[Step]:
        await self._prober.send(self._probes.side_call())
        return [await self._next_turn()]

    async def _two_conversations(self) -> list[Step]:
        await self._prober.open(self._tokens)
        return [await self._next_turn()]

    async def _late_system_message(self) -> list[Step]:
        return [await self._go_on(self._probes.late_system(self._last.request))]

    async def _fork(self) -> list[Step]:
        prober = self._prober
        most_tokens = min(FORK_TOKENS, 0.75 * prober.context_tokens, prober.affordable_tokens(prober.left_s / 5))
        whole = await prober.open(max(self._tokens, int(most_tokens)))
        fork = await prober.send(self._probes.fork(whole.request))
        before, after = await prober.server.tokens(whole.request), await prober.server.tokens(fork.request)
        if before and after:
            return [Step(whole, fork, common_prefix(before, after))]
        old, new = (text_of(sent.request.messages[-1]) for sent in (whole, fork))
        new_share = (len(new) - common_prefix(old, new)) / 4 / request_tokens(fork.request)
        return [Step(whole, fork, int(fork.prompt_tokens * (1 - new_share)))]

    async def _other_api(self, api: Api) -> list[Step]:
        async def send(request: Request) -> Sent:
            server = self._prober.server
            body = body_in(api, request, server.served_name)
            return self._prober.checked(request, await server.client.chat(body, reuse_connection=False, api=api))

        opening = await send(replace(self._probes.opening(self._prober.text_tokens(self._tokens)), tools=[]))
        return [Step(opening, await send(self._probes.next_turn(opening.request)), opening.prompt_tokens)]
