"""What is proven about a server before its numbers are believed: counts, tools, room and a cold cache."""

import secrets
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from prefixbench.core.errors import RunError, UserError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import (
    assistant,
    function_tool,
    split_system,
    user,
    with_text,
)
from prefixbench.core.requests import Reply, Request
from prefixbench.core.room import require_room
from prefixbench.core.thinking import CLOSING, OPENING
from prefixbench.core.truncation import too_short
from prefixbench.core.writer import NOUNS
from prefixbench.engines.launching import Reset
from prefixbench.servers.launched import LaunchedServer
from prefixbench.servers.probes import CHANCE_TOKENS, LARGE_BLOCK_PROBE_TOKENS, Probes, is_hit, require_key
from prefixbench.servers.server import Server, new_nonce

PROBE_SIZES_TOKENS = (200, LARGE_BLOCK_PROBE_TOKENS, 5000, 20_000)
PADDING = "One two three four. "
PASSING_FAULTS = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)


@dataclass
class Checks:
    server: Server
    reports_cached: bool = False
    hits: bool = False
    renders_tools: bool | None = None
    unrelated_cached_tokens: int = 0  # the template's preamble, which any two prompts share
    fixed_probe_tokens: int | None = None
    notes: list[str] = field(default_factory=list)
    _tools_refusal: str | None = None
    _probe_tokens: int = PROBE_SIZES_TOKENS[0]
    _probes_made: int = 0
    _reset_is_proven: bool = False
    _resets: list[Reset] = field(default_factory=list)

    def _fresh_probes(self) -> Probes:
        self._probes_made += 1
        # On a launched server they are seeded, so that a rerun meets the same cache state.
        seed = secrets.token_hex() if self.server.config.url else self._probes_made
        return Probes(seed, has_tools=self.renders_tools is not False)

    def _fresh_probe(self) -> Request:
        """Text that this server has never seen, and that differs from the last probe in its first word."""
        probes = self._fresh_probes()
        return probes.opening(self._probe_tokens, first_word=NOUNS[self._probes_made % len(NOUNS)])

    async def _send(self, request: Request) -> Reply:
        return self._succeeded(await self.server.send_adapting(request))

    def _succeeded(self, reply: Reply) -> Reply:
        if reply.error:
            require_key(reply, self.server.config.api_key_env)
            what = f"A test request failed: {reply.error.rstrip('.')}"
            raise self.server.failure(what)
        return reply

    async def before_run(self) -> None:
        """Also warms the server up."""
        server = self.server
        launched = isinstance(server, LaunchedServer)
        self._resets = [*server.launcher.resets(), "nonce"] if isinstance(server, LaunchedServer) else ["salt", "nonce"]
        await self._check_tools()
        await self._check_hits()  # right after a like probe, with which it shares the template's whole preamble
        await self._measure_template()
        await self._check_thinking()
        await self._warm_up()
        # Where no hit can be seen, a cache may still exist.
        server.caches_scripts = server.config.caching and (self.hits or not self.reports_cached)
        if not self.reports_cached:
            self.notes.append(f"The server reports no cached tokens, so they are unknown: {server.facts.fixes.counts}.")
        elif not self.hits and server.config.caching:
            problem = "The server gave no cache hit for a prompt sent twice"
            if launched and server.resolved.caching is not False:
                raise RunError(f"{problem}: check server.args and the model, or set server.caching to false.")
            self.notes.append(f"{problem}: its prefix cache seems to be off.")
        if not self.hits and not launched:
            self._resets = ["nonce"]  # a salt counts only where it is seen to work

    async def _measure_template(self) -> None:
        """The size of one fixed prompt shows a change of template, even on a server that does not tell its own."""
        tool = function_tool("look_up", "Look a word up.", {"word": {"type": "string"}}, ["word"])
        messages = [user("Hello."), assistant("Hello."), user("Go on.")]
        reply = await self.server.send(Request(messages, [tool] if self.renders_tools else []))
        self.fixed_probe_tokens = reply.prompt_tokens

    async def _check_thinking(self) -> None:
        """Some templates open the reasoning themselves. Without a parser, nothing in a short reply then shows it."""
        server = self.server
        ids = await server.speaker.token_ids(server.client, server.body(Request([user("Hello.")])))
        if ids:
            ending = str(await server.client.json("/detokenize", {"model": server.served_name, "tokens": ids[-4:]}))
        else:
            ending = server.prompter.render(Request([user("Hello.")]))[-20:] if server.prompter else ""
        server.opens_thought = OPENING in ending and CLOSING not in ending
        server.speaker.thinks = server.speaker.thinks or server.opens_thought

    async def _warm_up(self) -> None:
        """A server's first long prompt, tool history and reply of several tokens each cost it extra time.

        That reply also shows whether the model reasons.
        """
        request, probes = self._fresh_probe(), self._fresh_probes()
        for text_tokens, output_tokens in ((min(500, self.server.context // 8), 1), (100, 8)):
            if request.tools:
                request = probes.tool_step(request, text_tokens, with_reasoning=False)
            else:
                request = probes.next_turn(request, tokens=text_tokens)
            await self.server.send(request.generating(output_tokens))

    async def _check_tools(self) -> None:
        probe = self._fresh_probe()
        without = await self._send(replace(probe, tools=()))
        with_tools = await self.server.send_adapting(probe)
        if with_tools.server_lost or with_tools.http_status in PASSING_FAULTS:
            self._succeeded(with_tools)  # such a fault says nothing about tools
        if with_tools.error:
            self.renders_tools, self._tools_refusal = False, with_tools.error
            self.notes.append(f"The server refuses requests with tools ({with_tools.error}).")
        elif without.prompt_tokens is not None and with_tools.prompt_tokens is not None:
            self.renders_tools = with_tools.prompt_tokens > without.prompt_tokens
            if not self.renders_tools:
                self.notes.append("The chat template leaves tools out of the prompt.")

    async def _check_hits(self) -> None:
        server = self.server
        for size in PROBE_SIZES_TOKENS:
            if size > server.context * 0.7 or (size > PROBE_SIZES_TOKENS[1] and not server.resolved.caching):
                return
            self._probe_tokens = size
            probe = self._fresh_probe()
            miss, hit = await self._send(probe), await self._send(probe)
            self.reports_cached = hit.cached_tokens is not None
            self.unrelated_cached_tokens = miss.cached_tokens or 0
            self.hits = server.reports_hits = is_hit(miss, hit)
            if self.hits and miss.cached_tokens is None:
                server.omits_zero = True
                self.notes.append("The server reports cached tokens only on a hit, so an absent count is read as 0.")
            if self.hits or server.resolved.caching is False or not server.config.caching:
                return

    async def require_fit(self, arm: str, request: Request, is_private: bool = False) -> None:
        server = self.server
        if request.tools and self._tools_refusal:
            fix = server.facts.fixes.tools
            raise UserError(f"{arm} sends tools, which the server refuses ({self._tools_refusal}): {fix}.")
        tokens = await server.count_tokens(request)
        if tokens is None:  # nothing counts without running it
            tokens = await self._count_by_running(arm, request, is_private)
        if server.known_context:
            require_room(arm, tokens + request.max_tokens + server.facts.output_margin_tokens, server.known_context)

    async def _count_by_running(self, arm: str, request: Request, is_private: bool) -> int:
        server = self.server
        server.nonce = new_nonce()
        reply = await server.send(request)
        why = reply.error
        if not why and server.facts.may_truncate and await self._was_cut(request, reply):
            why = f"it kept {reply.prompt_tokens:,} of about {request_tokens(request):,} tokens"
        server.nonce = None
        if why:
            if is_private:  # a server may quote the prompt, and this message is stored with the run
                why = why.partition(": ")[0]
            if reply.server_lost:
                raise RunError(f"The server gave no answer to the longest prompt of {arm} ({why}).")
            fix = server.facts.fixes.context
            raise UserError(f"The server cannot take the longest prompt of {arm} ({why}): {fix}.")
        return reply.prompt_tokens or 0

    async def _was_cut(self, request: Request, reply: Reply) -> bool:
        """A server drops the oldest message first, or cuts at a limit. Either way, words added there do not count."""
        system, history = split_system(request.messages)
        if too_short(request, reply):
            return True
        if reply.prompt_tokens is None or not history:
            return False
        messages = [*system, with_text(history[0], before=PADDING), *history[1:]]
        padded = await self.server.send(replace(request, messages=messages).generating(1))
        return padded.prompt_tokens is not None and padded.prompt_tokens <= reply.prompt_tokens

    async def cold_start(self, warms_up: bool = True) -> str:
        """Empties the cache, or isolates what follows from it. Says how.

        A kind of reset is proven once, with a probe. After that, the arm's own coldest request shows whether it worked.
        """
        server = self.server
        if server.config.url and server.config.allow_flush and not await server.speaker.flush(server.client):
            raise RunError("The server refused a flush: enable its flush route, or remove server.allow_flush.")
        if not self.hits:
            if server.config.caching:
                await self._reset(self._resets[0])
                if warms_up:
                    await self._send(self._fresh_probe())
            return "unverified" if server.config.caching else "caching off"
        if self._reset_is_proven and await self._reset(self._resets[0]):
            if warms_up and self._resets[0] == "restart":  # a new process is slow on its first request
                await self._send(self._fresh_probe())
                await server.speaker.flush(server.client)
            return self._resets[0]
        while self._resets:
            self._reset_is_proven = await self._proves_cold(self._resets[0])
            if self._reset_is_proven:
                return self._resets[0]
            self._resets.pop(0)
        raise RunError("The server still reports an old prompt as cached after every kind of reset.")

    async def _proves_cold(self, reset: Reset) -> bool:
        server, probe = self.server, self._fresh_probe()
        server.salt = server.nonce = None
        if reset in ("salt", "nonce"):
            await self._reset(reset)
        if (await server.send(probe)).error:  # some APIs refuse a salt
            await self._reset("nonce")
            await self._send(probe)
            return False
        if not await self._reset(reset):
            return False
        cached_tokens = (await self._send(probe)).cached_tokens
        allowed = self.unrelated_cached_tokens + (CHANCE_TOKENS if reset == "nonce" else 0)
        if cached_tokens is None or cached_tokens > allowed:
            return False
        if isinstance(server, LaunchedServer):
            await server.speaker.flush(server.client)  # the probe goes too, where it can
        return True

    async def _reset(self, reset: Reset) -> bool:
        server = self.server
        server.salt = secrets.token_hex(8) if reset == "salt" else None
        server.nonce = new_nonce() if reset == "nonce" else None
        if reset == "restart" and isinstance(server, LaunchedServer):
            await server.restart()
        return reset != "flush" or await server.speaker.flush(server.client)

    def contaminated(self, first_cached_tokens: int) -> bool:
        return first_cached_tokens > self.unrelated_cached_tokens + CHANCE_TOKENS
