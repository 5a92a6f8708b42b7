"""Sends requests to llama-cpp-python's server, and reads their counts in its log."""

import asyncio
import re
import secrets
import time
from typing import TextIO

from prefixbench.core.messages import Json, user
from prefixbench.core.prefix import Tokens
from prefixbench.core.requests import Reply, Request
from prefixbench.engines.llama_cpp_python import settings
from prefixbench.engines.origin import Attached, Launched, Origin
from prefixbench.engines.resolved import Resolved
from prefixbench.engines.speaking import Speaker
from prefixbench.wire.client import Client

_HIT = re.compile(r"(\d+) prefix-match hit, remaining (\d+) prompt tokens")
_PREFILL = re.compile(r"prompt eval time = +([\d.]+) ms / +(\d+) tokens")
_DECODE = re.compile(r":\s+eval time = +([\d.]+) ms")
_END = "total time ="
BATCH_TOKENS = 512


class LlamaCppPythonSpeaker(Speaker):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._turn = asyncio.Lock()
        self._held_tokens: int | None = None  # the length of its sequence
        self._caching, self._saved_tokens = True, 0
        if isinstance(origin, Launched):
            self._caching, self._saved_tokens = origin.setup.config.caching, settings.saved_tokens(origin.setup)

    async def inspect(self, client: Client, listing: Json) -> Resolved:
        return Resolved(block_tokens=1, slots=1)

    async def flush(self, client: Client) -> bool:
        """Unrelated text takes the only sequence's place."""
        return not (await self._logged_chat(client, self.body(Request([user(secrets.token_hex(4))])))).error

    def body(self, request: Request) -> Json:
        body = super().body(request)
        # A null content fails its validation.
        body["messages"] = [m if m.get("content") is not None else {**m, "content": ""} for m in request.messages]
        if request.fixed_length and request.max_tokens > 1:
            body["min_tokens"] = request.max_tokens
        return body

    async def chat(self, client: Client, body: Json) -> Reply:
        # The server takes one request at a time. Queueing here instead ties each part of the log to its request.
        asked_at = time.perf_counter()
        async with self._turn:
            queue_s = time.perf_counter() - asked_at
            if not self._caching:
                await self.flush(client)  # no flag stops it from reusing its sequence
            reply = await self._logged_chat(client, body)
        reply.queue_s, reply.slot = queue_s, 0
        for name in ("ttft_s", "first_chunk_s", "total_s"):
            if (elapsed_s := getattr(reply, name)) is not None:
                setattr(reply, name, elapsed_s + queue_s)
        return reply

    async def prefill(self, client: Client, tokens: Tokens, turn_body: Json, served: Reply) -> Reply:
        if isinstance(self.origin, Attached):
            return await super().prefill(client, tokens, turn_body, served)
        async with self._turn:
            with self.origin.log.open(errors="replace") as log:
                log.seek(0, 2)
                reply = await super().prefill(client, tokens, turn_body, served)
                if reply.prompt_tokens is not None:  # else its lines would be taken for the next request's
                    await _request_log(log)
        self._held_tokens = None if self._saved_tokens else reply.prompt_tokens
        return reply

    async def _logged_chat(self, client: Client, body: Json) -> Reply:
        if isinstance(self.origin, Attached):
            return await client.chat(body)
        with self.origin.log.open(errors="replace") as log:
            log.seek(0, 2)
            reply = await client.chat(body)
            if not reply.error and not reply.abandoned:
                read_log(await _request_log(log), reply, body["max_tokens"], self._held_tokens)
        prompt, output = reply.prompt_tokens, reply.output_tokens
        self._held_tokens = prompt + output - 1 if prompt and output and not self._saved_tokens else None
        return reply


async def _request_log(log: TextIO) -> str:
    """Gives what the server logs for the request that has just ended. That comes a moment after the reply."""
    text = ""
    for _ in range(1000):
        text += log.read()
        if _END in text:
            return text
        await asyncio.sleep(0.002)
    return ""


def read_log(text: str, reply: Reply, max_tokens: int, held_tokens: int | None) -> None:
    hit, prefill, decode = _HIT.search(text), _PREFILL.search(text), _DECODE.search(text)
    if not prefill or not decode or text.count(_END) > 1:
        return
    reply.prefill_s, reply.decode_s = float(prefill[1]) / 1000, float(decode[1]) / 1000
    reply.output_tokens = max_tokens if reply.finish_reason == "length" else None
    if hit:
        reply.cached_tokens, reply.prompt_tokens = int(hit[1]), int(hit[1]) + int(hit[2])
        if hit[2] == "1":  # a batch of one token is logged as decoding
            reply.prefill_s = reply.decode_s = None
    elif "already cached" in text:  # the prompt is exactly its sequence, whose last logits it still has
        reply.cached_tokens = reply.prompt_tokens = held_tokens
    elif int(prefill[2]) % BATCH_TOKENS:
        reply.cached_tokens, reply.prompt_tokens = 0, int(prefill[2])


SPEAKER = LlamaCppPythonSpeaker
