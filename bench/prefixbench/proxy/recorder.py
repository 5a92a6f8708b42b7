"""`prefixbench record`: a loopback proxy that passes bytes through and logs each model call."""

import asyncio
import time
from pathlib import Path

import aiohttp
from aiohttp import web

from prefixbench.core.console import say
from prefixbench.core.errors import RunError
from prefixbench.core.ports import free_port
from prefixbench.core.requests import Reply
from prefixbench.proxy.listener import error_response, listening
from prefixbench.proxy.log_file import LogFile
from prefixbench.proxy.log_line import Exchange, log_line
from prefixbench.proxy.upstream import Upstream, passed_on
from prefixbench.wire.apis import api_at

# Routes on which servers generate text in some other API than the three that are logged.
OTHER_MODEL_ROUTES = tuple(
    """/completions /completion /infill /generate /api/chat /invocations /complete /responses/compact
    :generateContent :streamGenerateContent""".split()
)
ADVICE = "set the agent to use Chat Completions, Responses or Messages over HTTP"


class Recorder:
    def __init__(self, upstream: Upstream, log: LogFile) -> None:
        self._upstream, self._log = upstream, log
        self.failure: RunError | None = None
        self.failed = asyncio.Event()

    async def forward(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        api = api_at(request.path) if request.method == "POST" else None
        if api is None:
            _mention_if_unlogged(request)
            return await self._relay(request, body, None)
        exchange = Exchange(api, request.headers, body)
        identifying = self._upstream.identify(request.headers)
        try:
            return await self._relay(request, body, exchange)
        finally:  # also when the client has left, which cancels this and closes the upstream connection
            exchange.ended_at = time.perf_counter()
            if identifying.done():
                self._write(exchange)
            else:  # the line waits for the server's name; the client does not
                identifying.add_done_callback(lambda _: self._write(exchange))

    async def _relay(self, request: web.Request, body: bytes, exchange: Exchange | None) -> web.StreamResponse:
        response = web.StreamResponse(status=502)
        try:
            async with await self._upstream.send(request, body) as answer:
                if exchange:
                    exchange.status, exchange.reply_headers = answer.status, answer.headers
                headers = passed_on(answer.headers)
                response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
                await response.prepare(request)
                async for piece in answer.content.iter_any():
                    if exchange:
                        exchange.pieces.append((piece, time.perf_counter()))
                    await response.write(piece)
                await response.write_eof()
        except (aiohttp.ClientError, ConnectionError) as error:
            if not response.prepared:
                cause = type(error).__name__
                return error_response(502, f"prefixbench record cannot reach {self._upstream.root} ({cause})")
            if request.transport:
                request.transport.abort()  # so that the client sees the cut too
        return response

    def _write(self, exchange: Exchange) -> None:
        if self.failure:
            return
        reply, bad_counts = exchange.read_reply()
        try:
            self._log.append(log_line(exchange, exchange.read_request(), reply, self._upstream.name))
        except (ValueError, RecursionError):
            say(f"Not logged: a {exchange.api} request whose body cannot be read as a JSON object, plain or in gzip")
        except RunError as error:
            self.failure = error
            self.failed.set()
        else:
            say(f"{self._log.lines:>4}  {_summary(exchange, reply)}")
            for problem in dict.fromkeys(bad_counts):
                say(f"      The server sent a count that cannot be used: {problem}")


def _mention_if_unlogged(request: web.Request) -> None:
    if request.headers.get("Upgrade", "").lower() == "websocket":
        say(f"Not logged: a WebSocket upgrade at {request.path}, which is passed on as a plain request; {ADVICE}")
    elif request.method == "POST" and request.path.rstrip("/").endswith(OTHER_MODEL_ROUTES):
        say(f"Not logged: a model call to {request.path}; {ADVICE}")


def _summary(exchange: Exchange, reply: Reply) -> str:
    counts = (reply.prompt_tokens, reply.cached_tokens)
    prompt, cached = ("unknown" if count is None else f"{count:,}" for count in counts)
    ttft = "unknown" if reply.ttft_s is None else f"{reply.ttft_s:.3f} s"
    summary = f"prompt {prompt}  cached {cached}  TTFT {ttft}"
    if exchange.error:
        return f"{summary}  {exchange.error}"
    if reply.error:  # what follows a colon is the server's own text, which may quote a key
        return f"{summary}  incomplete: {reply.error.partition(': ')[0]}"
    return summary


async def record(url: str, out: Path, port: int | None) -> None:
    """Records until it is cancelled, or until the log cannot be written."""
    port = free_port(port)
    log = LogFile(out)
    upstream = Upstream(url)
    recorder = Recorder(upstream, log)
    try:
        say(f"Recording to {out}. Give your agent its base URL, and stop with Ctrl-C.")
        async with listening(recorder.forward, port):
            await recorder.failed.wait()
    finally:
        await upstream.close()  # which lets the lines that wait for the server's name be written
        log.close()
        if recorder.failure:
            raise recorder.failure
