"""Checks a running server. The most needed answers come first, so that a slow server still gives those."""

import asyncio
import textwrap
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from prefixbench.checker import long_prompt
from prefixbench.checker.caching import Caching, Pair, find_caching
from prefixbench.checker.judging import OTHER_APIS, Judge, block_tokens_of
from prefixbench.checker.prober import CONTEXT_SHARE, Prober, RefusedError
from prefixbench.checker.result import Case, Evidence, Name, Outcome, ServerCheck, Timing
from prefixbench.checker.server_cases import FORK_TOKENS, Player, Step
from prefixbench.checker.speeds import measure_speeds
from prefixbench.checker.template import LATE_SYSTEM_FIX
from prefixbench.checker.timing import LEAST_PREFILL_S
from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import RunError
from prefixbench.models.shape import Kind
from prefixbench.servers.attached import AttachedServer
from prefixbench.servers.server import NO_SUCH_ROUTE

WORK_SHARE = 0.87  # of the time limit; the rest is for starting and printing
PREFILLS_IN_LIMIT = 24  # an opening is sized to take this part of the time limit
SHORT_PREFILL_S = 0.5
MOST_TIMED_TRIES = 3
NO_TIME = "There was no time left."


async def check_server(config: ServerConfig, limit_s: float, only_caching: bool = False) -> ServerCheck:
    """With `only_caching`, it sends shorter prompts, and stops once it knows whether the server caches at all."""
    deadline_s = asyncio.get_running_loop().time() + WORK_SHARE * limit_s
    server, checker = AttachedServer(config), None
    try:
        async with asyncio.timeout_at(deadline_s), server:
            checker = _Checker(Prober(server, deadline_s), limit_s)
            await checker.run(only_caching)
    except TimeoutError:
        if checker is None:
            raise RunError(f"{config.url} did not answer within {limit_s:g} s: check that it is ready.") from None
        checker.result.notes.append(f"The {limit_s:g} s ran out before all was tried: raise --seconds.")
    except RefusedError as refusal:
        raise RunError(f"A test request failed: {refusal}.") from None
    return checker.finished()


class _Checker:
    def __init__(self, prober: Prober, limit_s: float) -> None:
        self._prober, self._server, self._limit_s = prober, prober.server, limit_s
        resolved = self._server.resolved
        self.result = ServerCheck(self._server.facts.name, self._server.served_name)
        self.result.reason = "The server was too slow or too busy to answer enough requests."
        self.result.block_tokens, self.result.context_tokens = resolved.block_tokens, resolved.context
        self._pairs: list[Pair] = []
        self._tries: dict[Name, list[list[Step]]] = {}
        self._cases: dict[Name, Case] = {}

    async def run(self, only_caching: bool) -> None:
        prober, result = self._prober, self.result
        await prober.warm_up()
        prefill_s = SHORT_PREFILL_S if only_caching else self._limit_s / PREFILLS_IN_LIMIT
        tokens = await prober.opening_tokens(prefill_s)
        caching = await find_caching(prober, tokens)
        self._pairs = caching.pairs
        result.caching, result.evidence, result.reason = caching.works, caching.evidence, caching.reason
        if caching.evidence is Evidence.TIMING:
            result.notes.append(f"For exact counts of cached tokens, {self._server.facts.fixes.counts}.")
        tokens = max(tokens, int(0.8 * caching.pairs[-1].cold.prompt_tokens))
        if caching.evidence is Evidence.TIMING:  # its controls may have filled most of the context
            tokens = min(tokens, int(CONTEXT_SHARE * prober.context_tokens))
        player = Player(prober, tokens)
        if caching.works:
            self._cases = {name: Case(name, Outcome.NOT_TRIED, what=NO_TIME) for name in player.plays()}
        else:
            self._cases[Name.GROWING_CONVERSATION] = self._without_cache(caching)
        if only_caching:
            return
        result.cases = long_prompt.open_cases(self._server)
        if long_prompt.is_urgent(self._server):
            await long_prompt.try_long_prompt(prober, result)
        if caching.works:
            await self._play_cases(caching, player)
        growing = self._cases[Name.GROWING_CONVERSATION]
        reuses = False if caching.works is False else growing.ok or None
        prober.probes.has_tools = False
        with suppress(RefusedError):
            await measure_speeds(prober, result, reuses)
        if not long_prompt.is_urgent(self._server):
            await long_prompt.try_long_prompt(prober, result)

    def _without_cache(self, caching: Caching) -> Case:
        name, pair = Name.GROWING_CONVERSATION, caching.pairs[-1]
        if caching.works is None:
            return Case(name, Outcome.UNSURE, pair.cold.prompt_tokens)
        fix = f"{self._server.facts.fixes.caching} If it is on, look for a clock in the chat template, or a router."
        got_tokens = pair.warm.reply.cached_tokens or 0
        return Case(name, Outcome.LOST, pair.cold.prompt_tokens, got_tokens, "The whole prompt is computed again.", fix)

    async def _play_cases(self, caching: Caching, player: Player) -> None:
        await player.start()
        for name in player.plays():
            if name in (Name.TOOL_LOOP, Name.TURN_AFTER_REASONING) and player.tools_refusal:
                what = f"The server refuses tools ({player.tools_refusal})."
                fix = f"Most agents need them: {self._server.facts.fixes.tools}."
                self._cases[name] = Case(name, Outcome.REFUSED, what=what, fix=fix)
                continue
            try:
                await self._play(name, player, caching)
            except RefusedError as refusal:
                self._note_refusal(name, refusal)
        # Each count narrows the block size down, so the verdicts are drawn again from all of them.
        for name in self._tries:
            await self._decide(name, self._judge(caching))

    async def _play(self, name: Name, player: Player, caching: Caching) -> None:
        tries: list[list[Step]] = []
        while len(tries) < MOST_TIMED_TRIES:
            await player.make_room()
            tries.append(await player.plays()[name]())
            self._tries[name] = tries
            judge = self._judge(caching)
            case = await self._decide(name, judge)
            is_settled = case.outcome is Outcome.KEPT or case.outcome is Outcome.LOST
            if is_settled or not judge.is_timed(name, tries[0]):
                return

    async def _decide(self, name: Name, judge: Judge) -> Case:
        self._cases[name] = await judge.explained(judge.verdict(name, self._tries[name]), self._tries[name][-1])
        return self._cases[name]

    def _judge(self, caching: Caching) -> Judge:
        prober, result = self._prober, self.result
        if caching.evidence is Evidence.COUNTS:
            sent = [step.sent for tries in self._tries.values() for step in tries[0]]
            counts = [each.reply.cached_tokens or 0 for each in (caching.pairs[-1].warm, *sent)]
            result.block_tokens = block_tokens_of(counts, self._server.resolved.block_tokens)
        can_time = caching.pairs[-1].cold.prompt_tokens * prober.token_s > max(LEAST_PREFILL_S, prober.floor_s / 2)
        scale = caching.scale(prober) if can_time or caching.evidence is Evidence.TIMING else None
        return Judge(self._server, caching.evidence, scale, result.block_tokens or 1)

    def _note_refusal(self, name: Name, refusal: RefusedError) -> None:
        status = refusal.reply.http_status
        self._tries.pop(name, None)
        if name in OTHER_APIS and status in NO_SUCH_ROUTE:
            del self._cases[name]
            api = "Messages" if name is Name.MESSAGES_API else "Responses"
            self.result.notes.append(f"The server has no {api} API.")
            return
        said = textwrap.shorten(str(refusal), 100, placeholder=" ...")
        case = Case(name, Outcome.REFUSED, what=f"The server refuses it ({said}).")
        # llama.cpp answers 500 when a template raises an error. Any other fault of the server leaves the case open.
        is_template_error = name is Name.LATE_SYSTEM_MESSAGE and status == HTTPStatus.INTERNAL_SERVER_ERROR
        is_fault = status is None or status >= HTTPStatus.TOO_MANY_REQUESTS
        if is_fault and not is_template_error:
            case = Case(name, Outcome.UNSURE, what=f"A request failed ({said}).")
        elif name is Name.LATE_SYSTEM_MESSAGE:
            case = replace(case, fix=LATE_SYSTEM_FIX)
        self._cases[name] = case

    def finished(self) -> ServerCheck:
        result, prober = self.result, self._prober
        result.cases = [*self._cases.values(), *result.cases]
        result.timings[:0] = self._timings()
        if prober.tiny and prober.tiny[0].reply.prompt_tokens is None:
            result.notes.append("The server counts no tokens at all, so every size here is an estimate.")
        if Name.FORK in self._tries:
            result.rolls_back = self._rolls_back(self._tries[Name.FORK][-1][0].earlier.prompt_tokens)
        return result

    def _timings(self) -> list[Timing]:
        """Gives each request whose cached tokens are known: by their count, or else by the verdict on it."""
        result, prober = self.result, self._prober
        reused = [(sent, 0) for sent in (*prober.tiny, *prober.cold)]
        if result.caching is not None:
            reused += [(pair.warm, pair.cold.prompt_tokens if result.caching else 0) for pair in self._pairs]
        has_counts = result.evidence is Evidence.COUNTS
        for name, tries in self._tries.items():
            if name not in OTHER_APIS and (has_counts or self._cases[name].ok):
                reused += [(step.sent, step.shared_tokens) for step in tries[-1]]
        return [
            sent.timing((sent.reply.cached_tokens or 0) if has_counts else built_tokens)
            for sent, built_tokens in reused
            if sent.reply.ttft_s is not None
        ]

    def _rolls_back(self, forked_tokens: int) -> bool | None:
        ok = self._cases[Name.FORK].ok
        if ok and forked_tokens < 0.8 * FORK_TOKENS and self._server.resolved.kind is not Kind.PLAIN:
            self.result.notes.append(
                f"The fork was tried in {forked_tokens:,} tokens. A sliding-window model fails only in longer prompts."
            )
            return None
        return ok
