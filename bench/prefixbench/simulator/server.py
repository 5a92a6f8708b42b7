"""A server made of cache models. It runs on the event loop's clock, which may be a virtual one."""

import asyncio
from typing import TYPE_CHECKING

from prefixbench.caches import Match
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
MACHINES = {"cuda": "an NVIDIA GPU", "metal": "Apple silicon", "cpu": "a CPU"}


class SimulatedServer:
    """Each replica prefills one request at a time, in the order of arrival. Decoding holds nobody up."""

    may_truncate = False

    def __init__(self, setup: Setup, timing: "Timing | None") -> None:
        if setup.prompter is None:
            raise UserError(f"{setup.model.name} has no chat template or no known tokenizer: name the original model.")
        self.setup, self.prompter, self._timing = setup, setup.prompter, timing
        self._modeller = modeller_of(setup)
        self._modelled = self._modeller.empty_cache()
        self.context, self.slots = setup.context, self._modelled.slots
        self.block_tokens: int | None = self._modelled.block_tokens
        self._replies = ReplyTokeniser(self._tokens)

    def describe(self) -> ServerDescription:
        modelled = self._modelled
        notes = [self._timing.note if self._timing else "There are no times: fit them to a measured run with --fit."]
        notes.append(
            f"This predicts {MACHINES[self.setup.device]}, by the rules of {self._modeller.version}: "
            "server.device and server.version name others."
        )
        notes += modelled.notes()
        if modelled.cache_tokens is None:
            notes.append("The cache is taken as unlimited: give its capacity as server.cache_tokens.")
        resolved = Resolved(
            version=self.setup.config.version,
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
        self._in_flight = [0] * replicas
        self._dispatcher = Dispatcher(replicas, sticky)

    async def _tokens(self, request: Request) -> Tokens:
        return self.prompter.tokens([request])[0]

    async def send(self, request: Request, route: Route) -> Reply:
        if request.max_tokens < self._modeller.least_output_tokens:
            request = request.generating(self._modeller.least_output_tokens)
        replica = self._dispatcher.choose(route.conversation)
        self._in_flight[replica] += 1
        try:
            return await self._serve(request, route, replica)
        finally:
            self._in_flight[replica] -= 1

    async def _serve(self, request: Request, route: Route, replica: int) -> Reply:
        clock, timing, caching = asyncio.get_running_loop().time, self._timing, self.setup.config.caching
        sent_at = clock()
        prompt = await self._tokens(request)
        output = UNKNOWN_TOKEN * (request.max_tokens - 1)
        script = await self._replies.tokens(route.script, request.options) if route.script and caching else None
        reply = Reply(finish_reason="length", prompt_tokens=len(prompt), output_tokens=request.max_tokens)
        reply.replica = replica if len(self._caches) > 1 else None
        async with self._prefilling[replica]:
            match = self._caches[replica].serve(prompt, output, route.slot, caching and request.cache != "bypass")
            reply.cached_tokens, reply.slot = match.cached_tokens, match.slot
            if script:
                reply.script_tokens = len(script)
                reply.script_cached = self._cache_script(script, request, match, replica)
            await asyncio.sleep(timing.ttft_s(len(prompt), match.cached_tokens) if timing else UNTIMED_S)
        if timing is None:
            return reply
        reply.ttft_s = clock() - sent_at
        decode_s = timing.decode_s(len(prompt), request.max_tokens)
        if decode_s is not None:
            await _decode(reply, route, request.max_tokens, decode_s)
            reply.total_s = clock() - sent_at
        return reply

    def _cache_script(self, script: Tokens, request: Request, turn: Match, replica: int) -> bool:
        """Mirrors the second request with which a replay caches its scripted reply. Tells whether one is sent."""
        fits = len(turn.prompt) + len(script) + 1 + self.setup.facts.output_margin_tokens <= self.context
        slots = self.slots or self.setup.config.slots
        is_full = slots is not None and self._in_flight[replica] > slots
        script = self._modeller.cached_script(script, request.max_tokens)
        if not script or not fits or is_full:
            return False
        self._caches[replica].serve(turn.prompt + script, "", turn.slot)
        return True


async def _decode(reply: Reply, route: Route, output_tokens: int, decode_s: float) -> None:
    """Waits for each token after the first, unless the request is abandoned."""
    for made in range(1, output_tokens):
        if route.abandon and route.abandon():
            reply.abandoned, reply.output_tokens = True, made
            return
        await asyncio.sleep(decode_s / (output_tokens - 1))
