"""`prefixbench record`: a loopback proxy that passes bytes through and logs each chat request."""

import asyncio
import contextlib
import os
import time
import zlib
from pathlib import Path
from typing import IO, Any

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from prefixbench.chat import Json, Reply
from prefixbench.client import KEEPALIVE_S, Stream, count_from_timings
from prefixbench.console import say
from prefixbench.engines.process import HOST, free_port
from prefixbench.errors import UserError
from prefixbench.wire.usage import read_usage

MAX_BODY_BYTES = 512 << 20
HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
HOP_BY_HOP |= {"proxy-authorization", "proxy-authenticate"}
# The rest of a body may hold credentials, such as LiteLLM's api_key or extra_headers.
LOGGED_FIELDS = """model messages tools functions tool_choice parallel_tool_calls response_format max_tokens
max_completion_tokens temperature top_p stop seed stream chat_template_kwargs reasoning_effort num_ctx""".split()
ID_HEADERS = ("x-conversation-id", "x-session-id")
Pieces = list[tuple[bytes, float]]  # each with the time of its arrival


def _passed_on(headers: Any) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_BY_HOP]


class Recorder:
    def __init__(self, url: str, file: IO[bytes]) -> None:
        self._base, self._file, self._count = url, file, 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        )

    async def close(self) -> None:
        await self._session.close()

    async def forward(self, request: web.BaseRequest) -> web.StreamResponse:
        body, pieces = await request.read(), Pieces()
        response, began, began_at = web.StreamResponse(status=502), time.time(), time.perf_counter()
        try:
            async with await self._upstream(request, body) as upstream:
                headers = _passed_on(upstream.headers)
                response = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=headers)
                await response.prepare(request)
                async for piece in upstream.content.iter_any():
                    pieces.append((piece, time.perf_counter()))
                    await response.write(piece)
                await response.write_eof()
        except (aiohttp.ClientError, ConnectionError) as error:
            if not response.prepared:
                message = f"prefixbench record cannot reach {self._base} ({type(error).__name__})"
                return web.json_response({"error": {"message": message}}, status=502)
            if request.transport:
                request.transport.abort()  # so that the client sees the cut too
        finally:  # also when the client has left, which cancels this and closes the upstream connection
            if request.method == "POST" and request.path.endswith("/chat/completions"):
                self._log(request, body, response, pieces, began, began_at)
        return response

    async def _upstream(self, request: web.BaseRequest, body: bytes) -> aiohttp.ClientResponse:
        url = URL(self._base + request.rel_url.raw_path_qs, encoded=True)
        # A new connection each time: llama.cpp drops one after a stream, though it says keep-alive.
        headers = [*_passed_on(request.headers), *([("Connection", "close")] if url.scheme == "http" else [])]
        payload = aiohttp.BytesPayload(body, content_type=request.headers.get("Content-Type")) if body else None
        return await self._session.request(request.method, url, headers=headers, data=payload, allow_redirects=False)

    def _log(
        self,
        request: web.BaseRequest,
        body: bytes,
        response: web.StreamResponse,
        pieces: Pieces,
        began: float,
        began_at: float,
    ) -> None:
        try:
            sent = msgspec.json.decode(_inflated([(body, 0)], request.headers)[0][0], type=dict)
        except (ValueError, RecursionError):
            say("A chat request whose body is not a JSON object was passed on, but not logged")
            return
        reply = _reply(_inflated(pieces, response.headers), response.content_type, began_at)
        usage: Json = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.output_tokens}
        line = {
            "time": began,
            "conversation_id": next((request.headers[name] for name in ID_HEADERS if name in request.headers), None),
            "request": {key: sent[key] for key in LOGGED_FIELDS if key in sent},
            "response": {
                "choices": [{"message": reply.message, "finish_reason": reply.finish_reason}],
                "usage": usage | {"prompt_tokens_details": {"cached_tokens": reply.cached_tokens}},
            },
            "ttft_s": reply.ttft_s,
            "total_s": time.perf_counter() - began_at,
            "error": None
            if response.status == 200
            else f"HTTP {response.status}"
            if response.prepared
            else "no answer",
            "complete": reply.error is None,
        }
        self._file.write(msgspec.json.encode(line) + b"\n")
        self._count += 1
        counts = [f"{n:,}" if isinstance(n, int) else "unknown" for n in (reply.prompt_tokens, reply.cached_tokens)]
        ttft = "unknown" if reply.ttft_s is None else f"{reply.ttft_s:.3f} s"
        problem = line["error"] or ("" if line["complete"] else "incomplete")
        say(f"{self._count:>4}  prompt {counts[0]}  cached {counts[1]}  TTFT {ttft}  {problem}".rstrip())


def _inflated(pieces: Pieces, headers: Any) -> Pieces:
    if headers.get("Content-Encoding") not in ("gzip", "deflate"):
        return pieces
    inflater = zlib.decompressobj(wbits=47)
    try:
        return [(inflater.decompress(piece, MAX_BODY_BYTES), arrived_at) for piece, arrived_at in pieces]
    except zlib.error:
        return [(b"", 0)]


def _reply(pieces: Pieces, content_type: str, began_at: float) -> Reply:
    """Parsed after the last byte has been passed on. A reply that is not streamed has no TTFT."""
    if content_type == "text/event-stream":
        stream = Stream()
        stream.sent_at = began_at
        for piece, arrived_at in pieces:
            stream.feed(piece, arrived_at)
        reply = stream.finish(time.perf_counter())
        count_from_timings(reply)
        return reply
    reply = Reply(error="not a chat completion")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        answer = msgspec.json.decode(b"".join(piece for piece, _ in pieces))
        reply = Reply(answer["choices"][0]["message"], answer["choices"][0].get("finish_reason"))
        reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = read_usage(answer.get("usage") or {})
    return reply


async def record(url: str, out: Path, port: int | None) -> None:
    port = free_port(port)
    try:
        file = os.fdopen(os.open(out, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)
    except OSError as error:
        raise UserError(f"Cannot create {out} ({error.strerror}): give --out a new file.") from None
    recorder = Recorder(url.removesuffix("/v1"), file)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", recorder.forward)
    runner = web.AppRunner(app, handler_cancellation=True, auto_decompress=False, access_log=None, shutdown_timeout=1)
    try:
        await runner.setup()
        await web.TCPSite(runner, HOST, port).start()
        say(f"Recording to {out}. Give your agent the base URL below, and stop with Ctrl-C.")
        print(f"http://{HOST}:{port}/v1", flush=True)
        await asyncio.Future()
    finally:
        await runner.cleanup()
        await recorder.close()
        file.close()
