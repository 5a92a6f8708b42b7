"""Sends a check's requests one at a time within its time limit, and learns how long a prompt may be."""

import asyncio
import secrets
from dataclasses import dataclass

from prefixbench.checker.result import Timing
from prefixbench.checker.timing import CLEAR_FACTOR, LEAST_PREFILL_S
from prefixbench.core.errors import RunError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.servers.probes import Probes, require_key
from prefixbench.servers.server import Server

TINY_TOKENS = 8
LEAST_TOKENS = 200
MOST_TOKENS = 2400
MOST_TIMED_TOKENS = 16_000
ASSUMED_CONTEXT_TOKENS = 4096  # Ollama's default, which is the smallest that is common
CONTEXT_SHARE = 0.35  # of the context for an opening, which the cases then more than double


class RefusedError(Exception):
    """The server answered a request with an error."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(str(reply.error).rstrip(". "))
        self.reply = reply


@dataclass(frozen=True)
class Sent:
    request: Request
    reply: Reply
    prompt_tokens: int  # an estimate, where the server counts none
    ttft_s: float

    def timing(self, cached_tokens: int) -> Timing:
        output_tokens = self.reply.output_tokens or self.request.max_tokens
        return Timing(self.prompt_tokens, cached_tokens, output_tokens, self.ttft_s, self.reply.total_s or self.ttft_s)


class Prober:
    def __init__(self, server: Server, deadline_s: float) -> None:
        """`deadline_s` is a time of the event loop's clock."""
        self.server, self._deadline_s = server, deadline_s
        self.probes = Probes(secrets.token_hex(), has_tools=False)  # tools would lengthen the smallest prompts
        self.tiny: list[Sent] = []
        self.cold: list[Sent] = []  # every request that shared nothing with an earlier one
        self._tokens_per_estimate = 1.0  # the server's tokens for each that `request_tokens` counts

    @property
    def left_s(self) -> float:
        return self._deadline_s - asyncio.get_running_loop().time()

    @property
    def floor_s(self) -> float:
        return min(sent.ttft_s for sent in self.tiny)

    @property
    def context_tokens(self) -> int:
        return self.server.known_context or ASSUMED_CONTEXT_TOKENS

    @property
    def token_s(self) -> float:
        """Gives the time for one token, from the quickest of the longest cold prompts so far."""
        longest = max(sent.prompt_tokens for sent in self.cold)
        return min(self._token_s(sent) for sent in self.cold if sent.prompt_tokens > 0.8 * longest)

    def _token_s(self, sent: Sent) -> float:
        tokens = sent.prompt_tokens - self.tiny[0].prompt_tokens
        return max(sent.ttft_s - self.floor_s, 0.1 * sent.ttft_s) / max(tokens, LEAST_TOKENS // 2)

    def affordable_tokens(self, seconds: float) -> int:
        return int(max(0, seconds) / self.token_s)

    def text_tokens(self, tokens: float) -> int:
        """Gives the size to ask of `probes`, for text that this server counts as `tokens`."""
        return int(tokens / self._tokens_per_estimate)

    def checked(self, request: Request, reply: Reply) -> Sent:
        if reply.server_lost:
            raise RunError(f"The server stopped answering: {reply.error}.")
        if not self.tiny:  # later on, only one of its APIs may be closed to us
            require_key(reply, self.server.config.api_key_env)
        if reply.error:
            raise RefusedError(reply)
        # A parser may hold all tokens back. The few that are asked for then count towards the wait.
        ttft_s = reply.ttft_s or reply.total_s or 0
        return Sent(request, reply, reply.prompt_tokens or request_tokens(request), ttft_s)

    async def send(self, request: Request) -> Sent:
        return self.checked(request, await self.server.send_adapting(request))

    async def open(self, tokens: int) -> Sent:
        """Starts a conversation that the server has never seen."""
        sent = await self.send(self.probes.opening(self.text_tokens(tokens)))
        self.cold.append(sent)
        return sent

    async def warm_up(self) -> None:
        """Finds a form of request that the server takes. Its first answer may have waited for the model to load."""
        try:
            await self.send(self.probes.opening(TINY_TOKENS))
        except RefusedError:
            self.probes.has_system = False
            await self.send(self.probes.opening(TINY_TOKENS))
        await self.time_floor()

    async def time_floor(self) -> None:
        self.tiny.append(await self.send(self.probes.opening(TINY_TOKENS)))

    async def opening_tokens(self, prefill_s: float) -> int:
        """Sends ever longer prompts, and gives the size of one that takes about `prefill_s`."""
        block_tokens = self.server.resolved.block_tokens or 1
        room_tokens = int(CONTEXT_SHARE * self.context_tokens)
        tokens = min(LEAST_TOKENS, room_tokens)
        while True:
            sent = await self.open(tokens)
            self._learn_token_size(sent)
            if 4 * tokens > min(MOST_TOKENS, room_tokens, self.affordable_tokens(prefill_s)):
                break
            tokens *= 4
        wanted = min(MOST_TOKENS, self.affordable_tokens(prefill_s))
        return min(max(wanted, LEAST_TOKENS, 3 * block_tokens), room_tokens)

    def timeable_tokens(self) -> int:
        """Gives the size of a prompt whose prefill stands out from a request's overhead, as far as one fits."""
        clear_s = CLEAR_FACTOR * max(LEAST_PREFILL_S, self.floor_s / 2)
        tokens = self.affordable_tokens(min(clear_s, self.left_s / 20))
        return min(tokens, MOST_TIMED_TOKENS, int(0.8 * self.context_tokens))

    def _learn_token_size(self, sent: Sent) -> None:
        tiny = self.tiny[0]
        counted = sent.prompt_tokens - tiny.prompt_tokens
        estimated = request_tokens(sent.request) - request_tokens(tiny.request)
        if counted > 0 and estimated > 0:
            self._tokens_per_estimate = max(0.5, counted / estimated)
