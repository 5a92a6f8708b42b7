"""From the bytes of an answer, with their times of arrival, to a Reply."""

import json
import time
from typing import Any

import msgspec

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, Reply
from prefixbench.wire.apis import APIS
from prefixbench.wire.reader import MISSHAPEN, error_text
from prefixbench.wire.usage import quantity, read_count

NORMAL_FINISHES = ("stop", "length", "tool_calls", "function_call")
# The numbers that llama.cpp and vLLM add to a reply: the object that holds them, and which of them are counts.
SERVER_COUNTS = {"timings": ("cache_n", "prompt_n", "predicted_n"), "__verbose": ("id_slot",), "metrics": ()}


class Stream:
    """Reads one answer: server-sent events with `feed`, or one JSON object with `feed_whole`."""

    def __init__(self, api: Api = "chat") -> None:
        self._reader = APIS[api].reader()
        self.reply = self._reader.reply
        self.bad_counts = self._reader.bad_counts  # these counts are unknown in the reply
        self.sent_at = time.perf_counter()
        self.token_chunks = 0
        self._rest = b""
        self._finish_s: float | None = None

    @property
    def has_ended(self) -> bool:
        return self._reader.ended

    def feed(self, data: bytes, arrived_at: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if not line.startswith((b"data:", b"error:")):
                continue
            name, _, payload = line.partition(b":")
            if payload.strip() == b"[DONE]":
                self._reader.ended = True
                continue
            try:
                event = _decode(payload)
                self._read({"error": event} if name == b"error" else event, arrived_at - self.sent_at)
            except MISSHAPEN:
                self.reply.error = f"the stream held an event that is not a {self._reader.event_name}"

    def feed_whole(self, data: bytes) -> None:
        """Reads a reply that was not streamed, and so has no TTFT."""
        self._reader.ended = True
        try:
            answer = _decode(data)
            if _is_error(answer):
                self.reply.error = f"error reply: {error_text(answer)}"
                return
            self._reader.read_whole(answer)
            self.reply.finish_reason = self.reply.finish_reason or "stop"
        except MISSHAPEN:
            self.reply.error = "the answer is not a model's reply"

    def _read(self, event: Json, elapsed_s: float) -> None:
        reply = self.reply
        if reply.first_chunk_s is None:
            reply.first_chunk_s = elapsed_s
        if _is_error(event):
            reply.error = f"error event: {error_text(event)}"
        elif self._reader.read_event(event):
            self.token_chunks += 1
            if reply.ttft_s is None:
                reply.ttft_s = elapsed_s
        if reply.finish_reason and self._finish_s is None:
            self._finish_s = elapsed_s

    def finish(self, ended_at: float) -> Reply:
        self.feed(b"\n", ended_at)
        reply = self._reader.finish()
        reply.total_s = ended_at - self.sent_at
        self._read_server_numbers()
        if reply.error or reply.abandoned:
            return reply
        if reply.finish_reason is None or not self._reader.ended:
            reply.error = "the stream was cut before its end"
        elif reply.finish_reason not in NORMAL_FINISHES:
            reply.error = f"the reply ended with '{reply.finish_reason}'"
        elif reply.ttft_s is None and (reply.output_tokens or 0) <= 1:
            reply.ttft_s = self._finish_s  # the only token was held back, or was the end of the sequence
        return reply

    def _read_server_numbers(self) -> None:
        """Leaves each count and time in the reply's extras as a number or None, so that engines can rely on them."""
        extras = self.reply.extras
        for section, counts in SERVER_COUNTS.items():
            if section not in extras:
                continue
            given = extras[section] if isinstance(extras[section], dict) else {}
            numbers: Json = {name: quantity(value) for name, value in given.items() if name.endswith("_ms")}
            for name in counts:
                numbers[name] = read_count(extras, f"{section}.{name}", self.bad_counts.append)
            extras[section] = given | {name: number for name, number in numbers.items() if name in given}


def _is_error(answer: Json) -> bool:
    return bool(answer.get("error")) or "error" in (answer.get("object"), answer.get("type"))


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        # Half a surrogate pair is valid JSON, but not text that can be saved. It becomes a question mark.
        return msgspec.json.decode(json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace"))
