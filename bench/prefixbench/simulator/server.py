"""A server made of cache models. It runs on the event loop's clock, which may be a virtual one."""

import asyncio
from typing import TYPE_CHECKING

from prefixbench.core.dispatch import Dispatcher
from prefixbench.core.errors import UserError
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request, Route
from prefixbench.engines.description import describe_own
from prefixbench.engines.parts import modeller_of
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import Setup
from prefixbench.models.reply_tokens import ReplyTokeniser
from prefixbench.results.meta import ServerDescription

if TYPE_CHECKING:
    from prefixbench.simulator.timing import Timing

UNKNOWN_TOKEN = chr(0xFFFFF)  # stands for generated text, which no later prompt repeats
UNTIMED_S = 1e-6


class SimulatedServer:
    """Each replica prefills one request at a time, in the order of arrival. Decoding holds nobody up."""

    may_truncate = False

    def __init__(self, setup: Setup, timing: "Timing | None") -> None:
        if setup.prompter is None:
            raise UserError(
                "simulate needs a tokenizer.json and a chat template: name the original model, not its GGUF."
            )
        self.setup, self.prompter, self._timing = setup, setup.prompter, timing
        self._modeller = modeller_of(setup)
        self._modelled = self._modeller.empty_cache()
        self.context, self.slots = setup.context, self._modelled.slots
        self.block_tokens: int | None = self._modelled.block_tokens
        self._replies = ReplyTokeniser(self._tokens)

    def describe(self) -> ServerDescription:
        modelled = self._modelled
        notes = [self._timing.note if self._timing else "There are no times: fit them to a measured run with --fit."]
        notes += modelled.notes()
        if modelled.cache_tokens is None:
            notes.append("The cache is taken as unlimited: give its capacity as server.cache_tokens.")
        resolved = Resolved(
            context=self.context,
            block_tokens=modelled.block_tokens,
            cache_tokens=modelled.cache_tokens,
            slots=modelled.slots,
            caching=self.setup.config.caching,
            details=modelled.details,
            notes=notes,
        )
        return describe_own(self.setup, resolved)

    def cold_start(self, sticky: bool) -> None:
        """Gives each replica an empty cache. With `sticky`, a conversation stays on its first replica."""
        replicas = self.setup.replicas
        self._caches = [self._modeller.empty_cache().cache for _ in range(replicas)]
        self._prefilling = [asyncio.Lock() for _ in range(replicas)]
        self._dispatcher = Dispatcher(replicas, sticky)

    async def _tokens(self, request: Request) -> Tokens:
        return self.prompter.tokens([request])[0]

    async def send(self, request: Request, route: Route) -> Reply:
        if request.max_tokens < self._modeller.least_output_tokens:
            request = request.generating(self._modeller.least_output_tokens)
        clock, timing, caching = asyncio.get_running_loop().time, self._timing, self.setup.config.caching
        sent_at = clock()
        prompt = await self._tokens(request)
        output = UNKNOWN_TOKEN * (request.max_tokens - 1)
        script = await self._replies.tokens(route.script, request.options) if route.script else None
        replica = self._dispatcher.choose(route.conversation)
        cache = self._caches[replica]
        async with self._prefilling[replica]:
            cached, slot = cache.serve(prompt, output, route.slot, caching and request.cache != "bypass")
            if script:
                cache.serve(prompt + script, "", slot, caching)
            await asyncio.sleep(timing.ttft_s(len(prompt), cached) if timing else UNTIMED_S)
        reply = Reply(finish_reason="length", prompt_tokens=len(prompt), cached_tokens=cached, slot=slot)
        reply.output_tokens, reply.script_cached = request.max_tokens, bool(script)
        reply.replica = replica if len(self._caches) > 1 else None
        if timing is None:
            return reply
        reply.ttft_s = clock() - sent_at
        decode_s = timing.decode_s(len(prompt), request.max_tokens)
        if decode_s is not None:
            await _decode(reply, route, request.max_tokens, decode_s)
            reply.total_s = clock() - sent_at
        return reply


async def _decode(reply: Reply, route: Route, output_tokens: int, decode_s: float) -> None:
    """Waits for each token after the first, unless the request is abandoned."""
    for made in range(1, output_tokens):
        if route.abandon and route.abandon():
            reply.abandoned, reply.output_tokens = True, made
            return
        await asyncio.sleep(decode_s / (output_tokens - 1))
