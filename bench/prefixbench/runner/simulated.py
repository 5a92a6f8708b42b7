"""A cache model in place of the server, on a virtual clock."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request, Route
from prefixbench.misses.explanation import cache_facts
from prefixbench.misses.ledger import Ledger
from prefixbench.models import default_model
from prefixbench.models.reply_tokens import ReplyTokeniser
from prefixbench.results.lines import Line
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.experiment import Arm
from prefixbench.runner.rehearsal import Rehearsal
from prefixbench.runner.testbed import Testbed, description, write_ledger
from prefixbench.servers.checks import require_room
from prefixbench.servers.fleet import Dispatcher
from prefixbench.servers.server import checked_engine

if TYPE_CHECKING:
    from prefixbench.simulator.timing import Timing

UNKNOWN_TOKEN = chr(0xFFFFF)  # stands for generated text, which no later prompt repeats
UNTIMED_S = 1e-6


@asynccontextmanager
async def simulated_testbed(timing: "Timing | None", config: ServerConfig, log: Path) -> AsyncIterator[Testbed]:
    yield Simulated(config, timing)


class Simulated:
    """Each replica prefills one request at a time, in the order of arrival. Decoding holds nobody up."""

    may_truncate = False

    def __init__(self, config: ServerConfig, timing: "Timing | None") -> None:
        if config.url:
            raise UserError("simulate takes no url: name the engine and the model.")
        self.config = config.model_copy(update={"model": config.model or default_model(reads_gguf=False)})
        self.engine, self._timing = checked_engine(self.config, launching=False), timing
        if not (prompter := self.engine.prompter):
            raise UserError(
                "simulate needs a tokenizer.json and a chat template: name the original model, not its GGUF."
            )
        self._prompter, self._resolved = prompter, self.engine.cache_model()[1]
        self.context, self.slots = self.engine.context, self._resolved.slots
        self.block_tokens = self._resolved.block_tokens
        self._replies = ReplyTokeniser(self._tokens)

    async def count_tokens(self, request: Request) -> int:
        return self._prompter.count(request)

    async def require_possible(self, arm: Arm, rehearsal: Rehearsal) -> None:
        if arm.server.routing == "cache_aware":
            raise UserError("A router's cache_aware policy is not modelled: simulate sticky or round_robin.")
        if arm.scripted_summary_tokens is None and rehearsal.asks_model:
            raise UserError(f"No model can write the summaries of {arm.name} here: add --set summaries=scripted.")
        for request in rehearsal.longest:
            extra_tokens = request.max_tokens + self.engine.output_margin_tokens
            require_room(arm.name, self._prompter.count(request) + extra_tokens, self.context)

    def describe(self) -> Json:
        notes = [self._timing.note if self._timing else "There are no times: fit them to a measured run with --fit."]
        if self.engine.model.needs_checkpoints:
            notes.append("This model has sliding-window or recurrent layers, which are not modelled: it may hit less.")
        if self._resolved.cache_tokens is None:
            notes.append("The cache is taken as unlimited: give its capacity as server.cache_tokens.")
        known = {"context": self.context, "caching": self.config.caching, "notes": notes}
        return description(self.engine, self._resolved, own=True) | known

    def begin(self, arm: Arm, repeat: int, write: Callable[[Line], None]) -> Pass:
        arm_pass = Pass(arm, repeat, write, asyncio.get_running_loop().time)
        arm_pass.tally.keeps_lines = arm.ledger
        arm_pass.backend, arm_pass.is_timed, arm_pass.has_model = self, self._timing is not None, False
        return arm_pass

    @asynccontextmanager
    async def cold_start(self, arm_pass: Pass) -> AsyncIterator[None]:
        replicas = range(self.engine.replicas)
        self._caches = [self.engine.cache_model()[0] for _ in replicas]
        self._prefilling = [asyncio.Lock() for _ in replicas]
        self._dispatcher = Dispatcher(len(replicas), arm_pass.arm.server.routing == "sticky")
        arm_pass.result.cold = "simulated"
        yield

    @asynccontextmanager
    async def measuring(self, arm_pass: Pass) -> AsyncIterator[None]:
        arm_pass.stopwatch.start()
        yield
        arm_pass.stopwatch.stop()

    async def finish(self, arm_pass: Pass) -> None:
        arm_pass.result.duration_s = round(arm_pass.elapsed_s, 6) if self._timing else None
        if arm_pass.arm.ledger:
            await write_ledger(partial(Ledger, cache_facts(self.describe()), self._prompter), arm_pass)

    async def _tokens(self, request: Request) -> Tokens:
        return self._prompter.tokens([request])[0]

    async def send(self, request: Request, route: Route) -> Reply:
        if request.max_tokens < self.engine.least_output_tokens:
            request = request.generating(self.engine.least_output_tokens)
        clock, timing = asyncio.get_running_loop().time, self._timing
        sent_at, prompt = clock(), await self._tokens(request)
        replica, output = self._dispatcher.choose(route.conversation), UNKNOWN_TOKEN * (request.max_tokens - 1)
        reuse = self.config.caching and request.cache != "bypass"
        script = route.script and await self._replies.tokens(route.script, request.options)
        async with self._prefilling[replica]:
            cached, slot = self._caches[replica].serve(prompt, output, route.slot, reuse)
            if script:
                self._caches[replica].serve(prompt + script, "", slot, self.config.caching)
            await asyncio.sleep(timing.ttft_s(len(prompt), cached) if timing else UNTIMED_S)
        reply = Reply(finish_reason="length", prompt_tokens=len(prompt), cached_tokens=cached, slot=slot)
        reply.script_cached = bool(script)
        reply.replica = replica if len(self._caches) > 1 else None
        reply.output_tokens, reply.ttft_s = request.max_tokens, clock() - sent_at if timing else None
        decode_s = timing and timing.decode_s(len(prompt), request.max_tokens)
        for made in range(1, request.max_tokens) if decode_s else ():
            if route.abandon and route.abandon():
                reply.abandoned, reply.output_tokens = True, made
                break
            await asyncio.sleep((decode_s or 0) / len(output))
        reply.total_s = None if decode_s is None else clock() - sent_at
        return reply
