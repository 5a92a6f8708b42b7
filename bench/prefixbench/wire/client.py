"""The streaming client. All timing happens here."""

import asyncio
import copy
import time
from collections.abc import Callable
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from prefixbench.core.console import say
from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, Reply
from prefixbench.wire.apis import APIS
from prefixbench.wire.rate_limits import RateLimitWaits
from prefixbench.wire.reader import error_text
from prefixbench.wire.stream import Stream

CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=120)
# Below the 5 s after which llama.cpp and uvicorn close an idle connection.
KEEPALIVE_S = 3


def count_from_timings(reply: Reply) -> None:
    """llama.cpp's `timings` hold the counts of a stream that had no usage."""
    timings = reply.extras.get("timings") or {}
    cached, fresh = timings.get("cache_n"), timings.get("prompt_n")
    if reply.prompt_tokens is None and cached is not None and fresh is not None:
        reply.prompt_tokens, reply.cached_tokens = cached + fresh, cached
        reply.output_tokens = timings.get("predicted_n")


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        return data.decode(errors="replace")


async def _start_clock(_: aiohttp.ClientSession, trace: SimpleNamespace, __: object) -> None:
    if trace.trace_request_ctx is not None:
        trace.trace_request_ctx.sent_at = time.perf_counter()


class Client:
    def __init__(self, url: str, timeout_s: float, api_key: str | None = None, waits_out_limits: bool = False) -> None:
        """With `waits_out_limits`, a request that gets HTTP 429 is sent again, for up to `timeout_s`."""
        self._patience_s = timeout_s if waits_out_limits else 0.0
        self._has_said_limit = False
        self._default_api: Api = "chat"
        self.root = url.removesuffix("/v1")
        has_version = any(part[:1] == "v" and part[1:2].isdigit() for part in URL(url).parts)
        self.api = url if has_version else f"{url}/v1"
        self._urls = {api: URL(self.api + endpoint.path) for api, endpoint in APIS.items()}
        self._timeout_s = timeout_s
        self._api_key = api_key
        self._headers: dict[str, str] = {}
        self._abandon: Callable[[], bool] | None = None
        # The clock starts when the connection is open, so handshakes stay out of TTFT.
        trace = aiohttp.TraceConfig()
        trace.on_request_headers_sent.append(_start_clock)
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            trace_configs=[trace],
        )

    def bound(self, headers: dict[str, str], abandon: Callable[[], bool] | None) -> Self:
        """The same connections, for one request with extra headers or a reason to stop early."""
        twin = copy.copy(self)
        twin._headers, twin._abandon = headers, abandon
        return twin

    def speaking(self, api: Api) -> Self:
        """The same connections, for a request that is written in another API."""
        twin = copy.copy(self)
        twin._default_api = api
        return twin

    async def close(self) -> None:
        await self._session.close()

    async def chat(self, body: Json, reuse_connection: bool = True, api: Api | None = None) -> Reply:
        """Sends a body that is written in `api`. A server's fault is never raised: it is the reply's `error`.

        After a rate limit, the reply's times are those of the last try.
        """
        waits, began_at = RateLimitWaits(self._patience_s), time.perf_counter()
        while True:
            tried_at = time.perf_counter()
            reply = await self._try_chat(body, reuse_connection, api or self._default_api)
            reply.rate_limits = waits.count
            reply.rate_limit_s = tried_at - began_at if waits.count else 0.0
            if reply.http_status != HTTPStatus.TOO_MANY_REQUESTS or not self._patience_s:
                return reply
            self._say_limit()
            if not await waits.wait(reply.extras.get("retry_after"), self._abandon):
                reply.rate_limits += 1
                if self._abandon and self._abandon():
                    return Reply(abandoned=True, rate_limits=reply.rate_limits, api=reply.api)
                reply.error = f"the rate limit outlasts server.timeout_s ({self._patience_s:g} s): {reply.error}"
                reply.server_lost = True
                return reply

    def _say_limit(self) -> None:
        if not self._has_said_limit:
            say("The server limits the rate of requests (HTTP 429), so they wait and are sent again")
        self._has_said_limit = True

    async def _try_chat(self, body: Json, reuse_connection: bool, api: Api) -> Reply:
        stream = Stream(api)
        reply = stream.reply
        reply.api = api
        headers = {**APIS[api].headers, **self._headers}
        if not reuse_connection:
            headers["Connection"] = "close"
        try:
            await self._post(self._urls[api], body, stream, headers)
        except TimeoutError:
            reply.error = f"no token for {self._timeout_s:g} s; if the prefill is that slow, raise server.timeout_s"
            reply.server_lost = True
        except aiohttp.ClientConnectorError as error:
            reply.error = f"cannot connect to {self.root} ({error.strerror})"
            reply.server_lost = True
        except aiohttp.ClientError as error:
            reply.error = reply.error or f"the stream was cut ({type(error).__name__})"
        stream.finish(time.perf_counter())
        if stream.bad_counts and not reply.error:
            reply.error = f"the server sent a count that cannot be used: {stream.bad_counts[0]}"
        if reply.error:
            reply.error = (reply.error.replace(self._api_key, "***") if self._api_key else reply.error)[:400]
        return reply

    async def _post(self, url: URL, body: Json, stream: Stream, headers: dict[str, str]) -> None:
        loop = asyncio.get_running_loop()
        async with (
            asyncio.timeout(self._timeout_s) as deadline,
            self._session.post(
                url,
                data=aiohttp.BytesPayload(msgspec.json.encode(body)),
                headers=headers,
                trace_request_ctx=stream,
                allow_redirects=False,
            ) as response,
        ):
            if response.status != 200:
                stream.reply.http_status = response.status
                stream.reply.extras["retry_after"] = response.headers.get("Retry-After")
                stream.reply.error = f"HTTP {response.status}: {error_text(_decode(await response.read()))}"
                return
            if response.content_type == "application/json" and not body.get("stream"):
                stream.feed_whole(await response.read())
                return
            while piece := await response.content.readany():
                before = stream.token_chunks
                stream.feed(piece, time.perf_counter())
                if stream.token_chunks > before:  # keep-alives do not put the deadline off
                    deadline.reschedule(loop.time() + self._timeout_s)
                    if self._abandon and self._abandon() and not stream.reply.finish_reason:
                        stream.reply.abandoned = True
                        response.close()
                        return

    async def call(self, path: str, body: Json | None = None) -> Any:
        """An untimed GET, or a POST of `body`. Gives the JSON or text of a 200, else None."""
        waits = RateLimitWaits(self._patience_s)
        try:
            while True:
                async with self._session.request(
                    "GET" if body is None else "POST",
                    path if "://" in path else self.root + path,
                    data=None if body is None else aiohttp.BytesPayload(msgspec.json.encode(body)),
                    timeout=CONTROL_TIMEOUT,
                    allow_redirects=False,
                ) as response:
                    data = await response.read()
                is_limited = response.status == HTTPStatus.TOO_MANY_REQUESTS
                if not is_limited or not await waits.wait(response.headers.get("Retry-After")):
                    return _decode(data) if response.status == 200 else None
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def reachable(self) -> bool:
        try:
            async with self._session.get(f"{self.api}/models", timeout=CONTROL_TIMEOUT, allow_redirects=False):
                return True
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def json(self, path: str, body: Json | None = None) -> Json:
        """Like `call`, for a route that gives an object. Empty when it gives anything else."""
        answer = await self.call(path, body)
        return answer if isinstance(answer, dict) else {}
