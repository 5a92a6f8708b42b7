"""The streaming chat client. All timing happens here."""

import asyncio
import copy
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import aiohttp
import msgspec
from yarl import URL

from prefixbench.chat import Json, Reply
from prefixbench.wire.usage import read_usage

NORMAL_FINISHES = ("stop", "length", "tool_calls", "function_call")
CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=120)
# Below the 5 s after which llama.cpp and uvicorn close an idle connection.
KEEPALIVE_S = 3


class Stream:
    """Reads server-sent events into a Reply."""

    def __init__(self) -> None:
        self.reply = Reply()
        self.sent_at = time.perf_counter()
        self.token_chunks = 0
        self._rest = b""
        self._ended = False
        self._finish_s: float | None = None
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, Json] = {}

    def feed(self, data: bytes, arrived_at: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not line.startswith((b"data:", b"error:")):
                continue
            name, _, payload = line.partition(b":")
            if payload.strip() == b"[DONE]":
                self._ended = True
                continue
            try:
                chunk = msgspec.json.decode(payload)
                self._read({"error": chunk} if name == b"error" else chunk, arrived_at - self.sent_at)
            except (ValueError, AttributeError, TypeError):
                self.reply.error = "the stream held an event that is not a chat chunk"

    def _read(self, chunk: Json, elapsed_s: float) -> None:
        reply = self.reply
        if reply.first_chunk_s is None:
            reply.first_chunk_s = elapsed_s
        if chunk.get("error") or chunk.get("object") == "error":
            reply.error = f"error event: {error_text(chunk)}"
        for choice in chunk.pop("choices", None) or ():
            if choice.get("finish_reason"):
                reply.finish_reason, self._finish_s = choice["finish_reason"], elapsed_s
            if self._read_delta(choice.get("delta") or {}) or _held_token(chunk, choice):
                self.token_chunks += 1
                if reply.ttft_s is None:
                    reply.ttft_s = elapsed_s
        if usage := chunk.pop("usage", None):
            reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = read_usage(usage)
        reply.extras.update(chunk)

    def _read_delta(self, delta: Json) -> bool:
        content = delta.get("content") or delta.get("refusal")
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        calls = delta.get("tool_calls")
        if delta.get("refusal"):
            self.reply.message["refusal"] = True
        if content:
            self._content.append(content)
        if reasoning:
            self._reasoning.append(reasoning)
        for piece in calls or ():
            empty = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            call = self._calls.setdefault(piece.get("index", len(self._calls)), empty)
            call["id"] = piece.get("id") or call["id"]
            for key in ("name", "arguments"):
                call["function"][key] += (piece.get("function") or {}).get(key) or ""
        return bool(content or reasoning or calls)

    def finish(self, ended_at: float) -> Reply:
        self.feed(b"\n", ended_at)
        reply = self.reply
        reply.total_s = ended_at - self.sent_at
        reply.message["content"] = "".join(self._content)
        if self._reasoning:
            reply.message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            reply.message["tool_calls"] = list(self._calls.values())
        if reply.error or reply.abandoned:
            return reply
        if reply.finish_reason is None or not (self._ended or reply.prompt_tokens is not None):
            reply.error = "the stream was cut before its end"
        elif reply.finish_reason not in NORMAL_FINISHES:
            reply.error = f"the reply ended with '{reply.finish_reason}'"
        elif reply.ttft_s is None and (reply.output_tokens or 0) <= 1:
            reply.ttft_s = self._finish_s  # the only token was held back, or was the end of the sequence
        return reply


def _held_token(chunk: Json, choice: Json) -> bool:
    """A tool parser holds the text back, but vLLM's ids, SGLang's logprobs or llama.cpp's count show a token."""
    counted = not choice.get("finish_reason") and (chunk.get("timings") or {}).get("predicted_n")
    return bool(counted or choice.get("token_ids") or (choice.get("logprobs") or {}).get("content"))


def count_from_timings(reply: Reply) -> None:
    """llama.cpp's `timings` hold the counts of a stream that had no usage."""
    if reply.prompt_tokens is None and "cache_n" in (timings := reply.extras.get("timings") or {}):
        reply.cached_tokens, reply.output_tokens = timings["cache_n"], timings["predicted_n"]
        reply.prompt_tokens = timings["cache_n"] + timings["prompt_n"]


def error_text(body: Any) -> str:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return " ".join(str(body).split())


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return data.decode(errors="replace")


async def _start_clock(_: aiohttp.ClientSession, trace: SimpleNamespace, __: object) -> None:
    if trace.trace_request_ctx is not None:
        trace.trace_request_ctx.sent_at = time.perf_counter()


class Client:
    def __init__(self, url: str, timeout_s: float, api_key: str | None = None) -> None:
        self.root = url.removesuffix("/v1")
        has_version = any(part[:1] == "v" and part[1:2].isdigit() for part in URL(url).parts)
        self.api = url if has_version else f"{url}/v1"
        self._chat_url = URL(f"{self.api}/chat/completions")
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

    async def close(self) -> None:
        await self._session.close()

    async def chat(self, body: Json, reuse_connection: bool = True) -> Reply:
        """Never raises for a server's fault: that is the reply's `error`."""
        stream = Stream()
        reply = stream.reply
        try:
            await self._post(msgspec.json.encode(body), stream, {} if reuse_connection else {"Connection": "close"})
        except TimeoutError:
            reply.error = f"no token for {self._timeout_s:g} s; if the prefill is that slow, raise server.timeout_s"
            reply.server_lost = True
        except aiohttp.ClientConnectorError as error:
            reply.error = f"cannot connect to {self.root} ({error.strerror})"
            reply.server_lost = True
        except aiohttp.ClientError as error:
            reply.error = reply.error or f"the stream was cut ({type(error).__name__})"
        stream.finish(time.perf_counter())
        if reply.error:
            reply.error = (reply.error.replace(self._api_key, "***") if self._api_key else reply.error)[:400]
        return reply

    async def _post(self, data: bytes, stream: Stream, headers: dict[str, str]) -> None:
        loop = asyncio.get_running_loop()
        async with (
            asyncio.timeout(self._timeout_s) as deadline,
            self._session.post(
                self._chat_url,
                data=aiohttp.BytesPayload(data),
                headers=headers | self._headers,
                trace_request_ctx=stream,
                allow_redirects=False,
            ) as response,
        ):
            if response.status != 200:
                stream.reply.error = f"HTTP {response.status}: {error_text(_decode(await response.read()))}"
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
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                path if "://" in path else self.root + path,
                data=None if body is None else aiohttp.BytesPayload(msgspec.json.encode(body)),
                timeout=CONTROL_TIMEOUT,
                allow_redirects=False,
            ) as response:
                data = await response.read()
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
