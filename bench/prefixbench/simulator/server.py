"""A server made of cache models. It runs on the event loop's clock, which may be a virtual one."""

import asyncio
from typing import TYPE_CHECKING

from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request, Route
from prefixbench.engines.description import describe_own
from prefixbench.engines.parts import modeller_of
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.scheduling import batching_of
from prefixbench.engines.setup import Setup
from prefixbench.results.meta import ServerDescription
from prefixbench.simulator.costs import UNTIMED
from prefixbench.simulator.prompts import Prompts
from prefixbench.simulator.replica import Replica
from prefixbench.simulator.routing import Router
from prefixbench.simulator.scheduler import UNKNOWN_TOKEN, Job, Scheduler

if TYPE_CHECKING:
    from prefixbench.simulator.timing import Timing

MACHINES = {"cuda": "an NVIDIA GPU", "metal": "Apple silicon", "cpu": "a CPU"}


class SimulatedServer:
    """Each replica has a scheduler and a cache of its own."""

    may_truncate = False

    def __init__(self, setup: Setup, timing: "Timing | None", prompts: Prompts) -> None:
        self.setup, self._prompts, self._timing = setup, prompts, timing
        self._modeller = modeller_of(setup)
        self._modelled = self._modeller.empty_cache()
        self.context, self.slots = setup.context, self._modelled.slots
        self.block_tokens: int | None = self._modelled.block_tokens
        self._batching = batching_of(
            setup.facts.name, setup.flags, setup.device == "cuda", self.slots or setup.config.slots
        )
        self._least_output_tokens = self._modeller.least_output_tokens

    def describe(self) -> ServerDescription:
        modelled = self._modelled
        notes = [self._timing.note if self._timing else "There are no times: simulate --fit takes them from a run."]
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

    def cold_start(self, routing: str) -> None:
        """Gives each replica an empty cache."""
        costs = self._timing.costs if self._timing else UNTIMED
        caches = [self._modeller.empty_cache().cache for _ in range(self.setup.replicas)]
        self._replicas = [Replica(Scheduler(cache, self._batching), costs) for cache in caches]
        self._router = Router(self._replicas, routing)

    async def send(self, request: Request, route: Route) -> Reply:
        caching, timing = self.setup.config.caching, self._timing
        sent_at_s = asyncio.get_running_loop().time()
        prompt = self._prompts.of(request)
        script = await self._prompts.replies.tokens(route.script, request.options) if route.script and caching else None
        output = UNKNOWN_TOKEN * (max(request.max_tokens, self._least_output_tokens) - 1)
        job = Job(prompt, output, route.slot, reuse=caching and request.cache != "bypass")
        if timing and timing.knows_decoding:
            job.abandon = route.abandon
        number = self._router.choose(route.conversation, prompt)
        replica, reply = self._replicas[number], Reply(finish_reason="length", prompt_tokens=len(prompt))

        def cache_script() -> None:
            if script:
                reply.script_tokens = len(script)
                reply.script_cached = self._cache_script(script, job, replica)

        await replica.serve(job, cache_script)
        reply.cached_tokens, reply.output_tokens, reply.slot = job.cached_tokens, job.made_tokens, job.slot
        reply.abandoned = job.tokens_left > 0
        reply.replica = number if len(self._replicas) > 1 else None
        if timing:
            reply.ttft_s = (job.first_token_at_s or 0.0) - sent_at_s
            if timing.knows_decoding or request.max_tokens == 1:
                reply.total_s = (job.ended_at_s or 0.0) - sent_at_s
        return reply

    def _cache_script(self, script: Tokens, turn: Job, replica: Replica) -> bool:
        """Mirrors the second request with which a replay caches its scripted reply. Tells whether one is sent."""
        fits = len(turn.prompt) + len(script) + 1 + self.setup.facts.output_margin_tokens <= self.context
        slots = self.slots or self.setup.config.slots
        is_full = slots is not None and replica.in_flight >= slots
        script = self._modeller.cached_script(script, turn.made_tokens)
        if not script or not fits or is_full:
            return False
        return replica.scheduler.store(turn.prompt + script, turn.slot)
