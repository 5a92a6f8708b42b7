"""A live server, launched or attached."""

import os
import secrets
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Self

from prefixbench.config.server import ServerConfig
from prefixbench.core.console import say
from prefixbench.core.errors import RunError, UserError, unknown
from prefixbench.core.messages import Json, split_system, with_text
from prefixbench.core.ports import LOOPBACK, free_port
from prefixbench.core.prefix import Tokens, as_tokens
from prefixbench.core.requests import Reply, Request, Route, ScriptedReply
from prefixbench.engines import ENGINES, Engine
from prefixbench.engines.base import DEFAULT_CONTEXT, Resolved
from prefixbench.engines.command import Command
from prefixbench.models import is_weightless
from prefixbench.models.reply_tokens import ReplyTokeniser, ScriptTokens
from prefixbench.servers.process import Process
from prefixbench.servers.sums import RequestSums
from prefixbench.wire.client import Client

LAUNCH_SETTINGS = [
    "slots",
    "caching",
    "cache_tokens",
    "host_cache_mib",
    "quantization",
    "chat_template",
    "package",
    "args",
    "port",
]


def checked_engine(config: ServerConfig, launching: bool = True) -> Engine:
    engine = ENGINES[config.engine](config)
    if not config.url:
        engine.check()
        if launching:
            engine.check_launch()
    for key in LAUNCH_SETTINGS if config.url else ():
        if getattr(config, key) != ServerConfig.model_fields[key].default:
            raise UserError(f"server.{key} applies only to a server that prefixbench launches: remove it, or the url.")
    return engine


class Server:
    client: Client

    def __init__(self, config: ServerConfig, log: Path, replica: int = 0) -> None:
        self.config = config
        self.engine = checked_engine(config)
        self.engine.replica = replica
        self.resolved = Resolved()
        self.process: Process | None = None
        self.command: Command | None = None
        self.salt: str | None = None  # one of these two separates an arm from what ran before it
        self.nonce: str | None = None
        self.omits_zero = False  # it was seen to report a hit, and to leave the count out on a miss
        self.caches_scripts = False  # whether scripted replies are put into its cache
        self.sums = RequestSums()
        self._replies = ReplyTokeniser(self.tokens)
        self._in_flight = 0
        self._log = log

    async def __aenter__(self) -> Self:
        key = os.environ.get(self.config.api_key_env, "").strip() if self.config.url else None
        self._port = 0 if self.config.url else free_port(self.config.port)
        self.url = self.config.url or f"http://{LOOPBACK}:{self._port}"
        self.client = Client(self.url, self.config.timeout_s, key)
        try:
            await (self._attach() if self.config.url else self._launch())
            limit, wanted = self.resolved.context, self.config.context
            if limit and wanted and wanted > limit:
                raise UserError(f"The server holds {limit:,} tokens, not {wanted:,}: lower server.context.")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.process:
            self.process.stop()
        await self.client.close()

    @property
    def known_context(self) -> int | None:
        asked = self.config.context if self.config.url else self.engine.context
        return min(filter(None, (asked, self.resolved.context)), default=None)

    @property
    def context(self) -> int:
        return self.known_context or DEFAULT_CONTEXT["cuda"]

    @property
    def slots(self) -> int | None:
        """None where requests cannot be sent to a slot."""
        return self.resolved.slots if self.engine.has_slots else None

    async def _launch(self) -> None:
        self.engine.log = self._log
        await self.restart()
        if await self.engine.wants_relaunch(self.client):
            await self.restart()
        self.resolved = await self.engine.inspect(self.client, next(iter(await self._models()), {}))

    async def restart(self) -> None:
        scratch = Path(tempfile.mkdtemp(prefix="prefixbench-"))
        try:
            command = self.engine.command(self._port, scratch)
        except BaseException:
            shutil.rmtree(scratch)
            raise
        if self.process:
            self.process.stop()
        else:
            say(f"Starting {self.engine.name} with {self.engine.model.name}")
        self.command = Command([*command.argv, *self.config.args], command.env | self.engine.own_gpus())
        self.process = Process(self.command, self._log, scratch)
        await self.process.wait_until(lambda: self.engine.ready(self.client), self.config.timeout_s)

    async def _models(self) -> list[Json]:
        return (await self.client.json(f"{self.client.api}/models")).get("data") or []

    async def _attach(self) -> None:
        models = {model["id"]: model for model in await self._models()}
        owners = {model.get("owned_by") for model in models.values()}
        recognised = next((engine for engine in ENGINES.values() if engine.owner and {engine.owner} == owners), None)
        named = ENGINES[self.config.engine]
        self.engine = (recognised or (Engine if named.owner else named))(self.config)
        wanted = None if is_weightless(self.config.model or "") else self.config.model
        if wanted and models and wanted not in models and recognised and len(models) > 1:
            raise unknown("model", wanted, models)
        if not wanted and len(models) != 1:
            if not await self.client.reachable():
                raise RunError(f"Cannot connect to {self.url}: start the server, or correct the address.")
            listed = (
                f"lists {', '.join(list(models)[:8])}" if models else f"lists none (is {self.config.api_key_env} set?)"
            )
            raise UserError(f"Name the model with --model: the server {listed}.")
        # llama.cpp answers to any name, so the run records the model that it really has.
        name = next(iter(models)) if len(models) == 1 and (recognised or not wanted) else str(wanted)
        if wanted and name != wanted:
            say(f"The server has only the model {name}, so that is used")
        self.engine.served_name = name
        self.resolved = await self.engine.inspect(self.client, models.get(name, {}))

    def body(self, request: Request, slot: int | None = None) -> Json:
        bypass = self.engine.bypass_fields() if request.cache == "bypass" else None
        nonce = new_nonce() if bypass == {} else self.nonce
        body = self.engine.body(with_nonce(request, nonce) if nonce else request)
        body |= ({"cache_salt": self.salt} if self.salt else {}) | (bypass or {})
        if slot is not None and self.resolved.slots:
            body |= self.engine.slot_fields(slot % self.resolved.slots)
        return body | self.config.extra_body

    async def send(self, request: Request, route: Route | None = None, via: Client | None = None) -> Reply:
        """`via` is a router's client, which may choose another replica."""
        route = route or Route()
        body = {key: value for key, value in self.body(request, route.slot).items() if value is not None}
        client = via or (self.client.bound({}, route.abandon) if route.abandon else self.client)
        self._in_flight += 1
        try:
            reply = await self.engine.chat(client, body)
        finally:
            self._in_flight -= 1
        if self.omits_zero and reply.cached_tokens is None and reply.prompt_tokens is not None:
            reply.cached_tokens = 0
        self.sums.add(reply)
        made, wanted = reply.output_tokens, body.get("max_tokens")
        if (
            not (reply.error or reply.abandoned)
            and body.get("ignore_eos")
            and made is not None
            and wanted
            and made < wanted
        ):
            reply.error = f"the server made {made} of {wanted} output tokens: its context or cache is too small"
        return reply

    async def script_tokens(self, request: Request, script: ScriptedReply | None) -> ScriptTokens | None:
        """Gives None where the scripted reply cannot be put into this server's cache."""
        if not script or not self.caches_scripts or not self.engine.can_prefill:
            return None
        reply_tokens = await self._replies.tokens(script, request.options)
        prompt_tokens = await self.tokens(request) if reply_tokens else None
        return ScriptTokens(prompt_tokens, reply_tokens) if prompt_tokens and reply_tokens else None

    async def cache_script(self, tokens: ScriptTokens, request: Request, served: Reply) -> None:
        """Leaves the cache as it would be had the model written the script's reply. Notes in `served` if it did."""
        served.script_tokens = len(tokens.reply)
        whole = tokens.prompt + tokens.reply
        fits = len(whole) + 1 + self.engine.output_margin_tokens <= self.context
        # A waiting request has taken the slot, and the whole prompt would be prefilled again in its way.
        is_full = self.resolved.slots is not None and self._in_flight >= self.resolved.slots
        if served.error or served.prompt_tokens != len(tokens.prompt) or not fits or is_full:
            return
        self._in_flight += 1
        try:
            reply = await self.engine.prefill(self.client, whole, self.body(request), served)
        finally:
            self._in_flight -= 1
        if self.omits_zero and reply.cached_tokens is None and reply.prompt_tokens is not None:
            reply.cached_tokens = 0
        self.sums.add(reply)
        served.script_cached = not reply.error

    async def tokens(self, request: Request) -> Tokens | None:
        """The prompt's tokens, without running it: the server's own where it offers them."""
        if ids := await self.engine.token_ids(self.client, self.body(replace(request, cache="use"))):
            return as_tokens(ids)
        return self.engine.prompter.tokens([request])[0] if self.engine.prompter else None

    async def count_tokens(self, request: Request) -> int | None:
        tokens = await self.tokens(request)
        return None if tokens is None else len(tokens)


def new_nonce() -> str:
    """Digits only, since tokenizers split those by length and not by value."""
    return f"{secrets.randbelow(10**12):012}"


def with_nonce(request: Request, nonce: str) -> Request:
    """Marks both the system text and the first tool, as templates differ in which comes first."""
    system, history = split_system(request.messages)
    first, *others = system or [{"role": "system", "content": ""}]
    tools = list(request.tools)
    if tools:
        function = tools[0]["function"]
        tools[0] = {**tools[0], "function": {**function, "description": f"{nonce} {function.get('description') or ''}"}}
    return replace(request, messages=[with_text(first, before=f"{nonce}\n"), *others, *history], tools=tools)
