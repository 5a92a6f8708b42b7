"""What launched and attached servers share: sending requests, and caching scripted replies."""

import hashlib
import secrets
from abc import ABC, abstractmethod
from dataclasses import replace
from http import HTTPStatus
from typing import Self

from prefixbench.config.server import ServerConfig
from prefixbench.core.errors import RunError, UserError
from prefixbench.core.estimate import request_tokens
from prefixbench.core.messages import Json, split_system, with_text
from prefixbench.core.prefix import Tokens, as_tokens
from prefixbench.core.requests import Api, Original, Reply, Request, Route, ScriptedReply
from prefixbench.core.thinking import shows_thinking
from prefixbench.engines.facts import Facts
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.setup import DEFAULT_CONTEXT
from prefixbench.engines.speaking import Speaker
from prefixbench.models.prompter import Prompter
from prefixbench.models.reply_tokens import ReplyTokeniser, ScriptTokens
from prefixbench.results.meta import ServerDescription
from prefixbench.servers.other_apis import obstacle, original_body
from prefixbench.servers.sums import RequestSums
from prefixbench.wire.client import Client

THINKING_TOKENS = 4096  # added to the limit of an answer, for a model that reasons first
ESTIMATE_MARGIN = 1.3
NO_SUCH_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


class Server(ABC):
    client: Client
    speaker: Speaker  # known once the server is open
    url: str

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.resolved = Resolved()
        self.salt: str | None = None  # one of these two separates an arm from what ran before it
        self.nonce: str | None = None
        self.reports_hits = False  # it was seen to report one
        self.omits_zero = False  # it was seen to report a hit, and to leave the count out on a miss
        self.caches_scripts = False  # whether scripted replies are put into its cache
        self.opens_thought = False  # its prompts end with the tag that opens reasoning
        self.sums = RequestSums()
        self._absent_apis: set[Api] = set()
        self._replies = ReplyTokeniser(self.tokens)
        self._in_flight = 0

    async def __aenter__(self) -> Self:
        self.client = self._connect()
        try:
            await self._open()
            limit, wanted = self.resolved.context, self.config.context
            if limit and wanted and wanted > limit:
                raise UserError(f"The server holds {limit:,} tokens, not {wanted:,}: lower server.context.")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.client.close()

    @abstractmethod
    def _connect(self) -> Client:
        """Sets `url`, and gives a client for it."""

    @abstractmethod
    async def _open(self) -> None:
        """Makes the server ready for requests, and sets `speaker` and `resolved`."""

    @abstractmethod
    def describe(self) -> ServerDescription:
        """Gives what run.json says of this server."""

    @abstractmethod
    def failure(self, what: str) -> RunError:
        """Gives an error that says `what`, with any evidence that is at hand."""

    @property
    def facts(self) -> Facts:
        return self.speaker.facts

    @property
    def served_name(self) -> str:
        return self.speaker.origin.served_name

    @property
    def prompter(self) -> Prompter | None:
        """None where the tokenizer is not at hand."""
        return None

    @property
    def _asked_context(self) -> int | None:
        return self.config.context

    @property
    def known_context(self) -> int | None:
        return min(filter(None, (self._asked_context, self.resolved.context)), default=None)

    @property
    def context(self) -> int:
        return self.known_context or DEFAULT_CONTEXT["cuda"]

    @property
    def slots(self) -> int | None:
        """None where requests cannot be sent to a slot."""
        return self.resolved.slots if self.facts.has_slots else None

    async def _models(self) -> list[Json]:
        return (await self.client.json(f"{self.client.api}/models")).get("data") or []

    def body(self, request: Request, slot: int | None = None) -> Json:
        bypass = self.speaker.bypass_fields() if request.cache == "bypass" else None
        nonce = new_nonce() if bypass == {} else self.nonce
        body = self.speaker.body(with_nonce(request, nonce) if nonce else request)
        if self.salt:
            body["cache_salt"] = combined_salt(self.salt, body.get("cache_salt"))
        body |= bypass or {}
        if slot is not None and self.resolved.slots:
            body |= self.speaker.slot_fields(slot % self.resolved.slots)
        return self.speaker.adapted(body) | self.config.extra_body

    async def send(self, request: Request, route: Route | None = None, via: Client | None = None) -> Reply:
        """`via` is a router's client, which may choose another replica."""
        route = route or Route()
        if self.speaker.thinks and not request.fixed_length:
            request = await self._with_room_to_think(request)
        body = _without_nulls(self.body(request, route.slot))
        client = via or (self.client.bound({}, route.abandon) if route.abandon else self.client)
        self._in_flight += 1
        try:
            if route.original:
                reply = await self._send_original(client, route.original, request, body)
            else:
                reply = await self.speaker.chat(client, body)
        finally:
            self._in_flight -= 1
        self.speaker.thinks = self.speaker.thinks or shows_thinking(reply.message)
        reply.starts_in_thought = self.opens_thought and "chat_template_kwargs" not in request.options
        if self.omits_zero and reply.cached_tokens is None and reply.prompt_tokens is not None:
            reply.cached_tokens = 0
        self.sums.add(reply)
        made, wanted = reply.output_tokens, body.get("max_tokens")
        ended_early = made is not None and bool(wanted) and made < body["max_tokens"]
        if ended_early and body.get("ignore_eos") and not (reply.error or reply.abandoned):
            reply.error = f"the server made {made} of {wanted} output tokens: its context or cache is too small"
        return reply

    async def send_adapting(self, request: Request) -> Reply:
        """Sends a test request again for as long as the server's refusals say what to change in all requests."""
        while True:
            reply = await self.send(request)
            is_refused = reply.http_status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
            note = self.speaker.adapt(reply.error or "") if is_refused else None
            if not note:
                return reply
            self.resolved.notes.append(note)

    async def _send_original(self, client: Client, original: Original, request: Request, chat_body: Json) -> Reply:
        """Falls back on the chat form, and then notes the reason in the reply."""
        why_chat = obstacle(original, request, chat_body, self.facts)
        if not why_chat and self.nonce:
            why_chat = "arms are kept apart by a nonce in the prompt"
        if not why_chat and original.api not in self._absent_apis:
            body = _without_nulls(original_body(original, request, chat_body) | self.config.extra_body)
            reply = await self.speaker.chat(client.speaking(original.api), body)
            omits_zero = self.reports_hits and original.api in self.facts.omits_zero_in_apis
            if omits_zero and reply.cached_tokens is None and reply.prompt_tokens is not None:
                reply.cached_tokens = 0
            if reply.http_status not in NO_SUCH_ROUTE:
                return reply
            self._absent_apis.add(original.api)
        reply = await self.speaker.chat(client, chat_body)
        reply.why_chat = why_chat or "this server lacks that API"
        return reply

    async def _with_room_to_think(self, request: Request) -> Request:
        """Raises the output limit, as far as the context allows."""
        prompt_tokens = await self.count_tokens(request) or round(ESTIMATE_MARGIN * request_tokens(request))
        room_tokens = self.context - prompt_tokens - self.facts.output_margin_tokens - 1
        wanted_tokens = min(request.max_tokens + THINKING_TOKENS, room_tokens)
        return replace(request, max_tokens=max(request.max_tokens, wanted_tokens))

    async def script_tokens(self, request: Request, script: ScriptedReply | None) -> ScriptTokens | None:
        """Gives None where the scripted reply cannot be put into this server's cache."""
        can_prefill = self.facts.takes_token_ids or self.prompter is not None
        if not script or not self.caches_scripts or not can_prefill:
            return None
        reply_tokens = await self._replies.tokens(script, request.options)
        prompt_tokens = await self.tokens(request) if reply_tokens else None
        return ScriptTokens(prompt_tokens, reply_tokens) if prompt_tokens and reply_tokens else None

    async def cache_script(self, tokens: ScriptTokens, request: Request, served: Reply) -> None:
        """Leaves the cache as it would be had the model written the script's reply. Notes in `served` if it did."""
        served.script_tokens = len(tokens.reply)
        whole = tokens.prompt + tokens.reply
        fits = len(whole) + 1 + self.facts.output_margin_tokens <= self.context
        # A waiting request has taken the slot, and the whole prompt would be prefilled again in its way.
        is_full = self.resolved.slots is not None and self._in_flight >= self.resolved.slots
        if served.error or served.prompt_tokens != len(tokens.prompt) or not fits or is_full:
            return
        self._in_flight += 1
        try:
            reply = await self.speaker.prefill(self.client, whole, self.body(request), served)
        finally:
            self._in_flight -= 1
        if self.omits_zero and reply.cached_tokens is None and reply.prompt_tokens is not None:
            reply.cached_tokens = 0
        self.sums.add(reply)
        served.script_cached = not reply.error

    async def tokens(self, request: Request) -> Tokens | None:
        """The prompt's tokens, without running it: the server's own where it offers them."""
        if ids := await self.speaker.token_ids(self.client, self.body(replace(request, cache="use"))):
            return as_tokens(ids)
        return self.prompter.tokens([request])[0] if self.prompter else None

    async def count_tokens(self, request: Request) -> int | None:
        tokens = await self.tokens(request)
        return None if tokens is None else len(tokens)


def _without_nulls(body: Json) -> Json:
    return {key: value for key, value in body.items() if value is not None}


def combined_salt(arm_salt: str, own_salt: object) -> str:
    """Keeps requests apart if either salt differs. It is a hash, since servers limit a salt's length."""
    if not own_salt:
        return arm_salt
    return hashlib.sha256(f"{arm_salt} {own_salt!a}".encode()).hexdigest()[:32]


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
