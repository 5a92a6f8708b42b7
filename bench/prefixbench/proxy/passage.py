"""Carries one request of a client to the server, and the answer back."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from prefixbench.core.messages import Json
from prefixbench.proxy.exchange import Exchange
from prefixbench.proxy.listener import error_response
from prefixbench.proxy.upstream import Upstream, passed_on
from prefixbench.wire.json_bytes import encode
from prefixbench.wire.relays.base import Relay


@dataclass
class Passage:
    upstream: Upstream
    request: web.Request
    data: bytes  # the client's body
    response: web.StreamResponse | None = None  # None until the client's answer has begun

    async def send(self, body: Json | None) -> aiohttp.ClientResponse:
        """Sends a body with the client's headers. Without one, it sends the client's own bytes."""
        if body is None:
            return await self.upstream.send(self.request, self.data)
        return await self.upstream.send(self.request, encode(body), is_rewritten=True)

    async def carry(
        self,
        body: Json | None,
        exchange: Exchange | None = None,
        relay: Relay | None = None,
        withheld_statuses: Collection[int] = (),
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Sends a request and passes its answer on, through `relay` if there is one.

        `on_end` is called as soon as a stream has ended, since the client may then send its next request.
        """
        try:
            async with await self.send(body) as answer:
                if exchange:
                    exchange.begin_answer(answer.status, answer.headers)
                if answer.status in withheld_statuses:
                    return
                if answer.status != 200:
                    relay = None
                if self.response is not None and (relay is None or not (exchange and exchange.is_stream)):
                    self._cut()  # an earlier round has begun a stream, which this answer cannot continue
                elif relay and exchange and not exchange.is_stream:
                    await self._carry_whole(answer, exchange, relay)
                else:
                    await self._carry_pieces(answer, exchange, relay, on_end)
        except (aiohttp.ClientError, ConnectionError) as error:
            if self.response is None:
                cause = type(error).__name__
                self.response = error_response(502, f"prefixbench cannot reach {self.upstream.root} ({cause})")
            else:
                self._cut()

    async def _carry_whole(self, answer: aiohttp.ClientResponse, exchange: Exchange, relay: Relay) -> None:
        data = await answer.read()
        exchange.take(data, time.perf_counter())
        data = relay.feed_whole(data)
        if not relay.goes_on:
            self.response = web.Response(body=data, headers=passed_on(answer.headers, but=("content-length",)))
            await self.response.prepare(self.request)
            await self.response.write_eof()

    async def _carry_pieces(
        self, answer: aiohttp.ClientResponse, exchange: Exchange | None, relay: Relay | None, on_end: Callable[[], None]
    ) -> None:
        if self.response is None:
            headers = passed_on(answer.headers, but=("content-length",) if relay else ())
            self.response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
            await self.response.prepare(self.request)
        async for piece in answer.content.iter_any():
            arrived_at = time.perf_counter()
            try:
                if shown := relay.feed(piece) if relay else piece:
                    await self.response.write(shown)
            finally:
                if exchange:
                    exchange.take(piece, arrived_at)
            if exchange and exchange.stream.has_ended:
                on_end()
        if relay and (rest := relay.feed(b"")):
            await self.response.write(rest)
        if not (relay and relay.goes_on):
            await self.response.write_eof()

    def _cut(self) -> None:
        """Lets the client see that its answer is not whole."""
        if self.request.transport:
            self.request.transport.abort()

    async def ask(self, body: Json, exchange: Exchange) -> None:
        """Sends a request of the proxy's own, whose answer the client does not get."""
        try:
            async with await self.send(body) as answer:
                exchange.begin_answer(answer.status, answer.headers)
                async for piece in answer.content.iter_any():
                    exchange.take(piece, time.perf_counter())
        except (aiohttp.ClientError, ConnectionError):
            pass  # the reply will say that it was cut, or that there was none
        except asyncio.CancelledError:
            exchange.stream.reply.abandoned = True
            raise

    def finished(self) -> web.StreamResponse:
        if self.response is None:
            return error_response(502, "The server's reply to prefixbench was cut before its end.")
        return self.response
