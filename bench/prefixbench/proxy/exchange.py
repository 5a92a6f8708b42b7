"""One request to the server and its answer, as they pass through."""

import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from prefixbench.core.messages import Json
from prefixbench.core.requests import Api, Kind, Reply, Request
from prefixbench.proxy.listener import MAX_BODY_BYTES
from prefixbench.wire.client import count_from_timings
from prefixbench.wire.json_bytes import decode
from prefixbench.wire.stream import Stream


@dataclass
class Outcome:
    """What a proxy tells of one request to the server. The reply's counts and times are the server's, unedited."""

    kind: Kind  # `turn` for the client's request, `recovery` for a further round of it, or a side request's kind
    reply: Reply
    sent_at: float  # on the clock of time.perf_counter
    conversation: int | None = None  # numbered from 1; None if the request was not followed
    turn: int = 0
    changed: bool = False
    background: bool = False  # it ran in a pause, so no turn waited for it
    compute_s: float = 0.0  # for which the proxy's and the strategy's own code held the request up
    saved_tokens: int = 0  # an estimate of the uncached tokens spared; negative for a cost
    fault: str | None = None  # why the strategy was not applied
    request: Request | None = None  # what the server got, in chat form; None if the proxy could not read it


class Exchange:
    def __init__(self, api: Api) -> None:
        self.api = api
        self.unix_time = time.time()
        self.status: int | None = None  # None when the server gave no answer
        self.is_stream = False
        self.stream = Stream(api)
        self._whole: list[bytes] = []
        self._inflater = _Inflater({})
        self._reply: Reply | None = None

    def begin_answer(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        self.is_stream = headers.get("Content-Type", "").lower().startswith("text/event-stream")
        self._inflater = _Inflater(headers)

    def take(self, piece: bytes, arrived_at: float) -> None:
        piece = self._inflater.inflate(piece)
        if self.is_stream:
            self.stream.feed(piece, arrived_at)
        else:
            self._whole.append(piece)

    def finish(self) -> Reply:
        """Gives the reply, as far as it has come. Later calls give the same."""
        if self._reply is None:
            if not self.is_stream:
                self.stream.feed_whole(b"".join(self._whole))
            self._reply = self.stream.finish(time.perf_counter())
            count_from_timings(self._reply)
            if self.error and not self._reply.abandoned:
                self._reply.error = self.error
        return self._reply

    @property
    def error(self) -> str | None:
        if self.status is None:
            return "no answer"
        return None if self.status == 200 else f"HTTP {self.status}"


def read_body(data: bytes, headers: Mapping[str, str]) -> Json | None:
    """Reads a request's body, if it is a JSON object."""
    try:
        body = decode(_Inflater(headers).inflate(data))
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


class _Inflater:
    def __init__(self, headers: Mapping[str, str]) -> None:
        is_packed = headers.get("Content-Encoding", "").lower() in ("gzip", "deflate")
        self._zlib = zlib.decompressobj(wbits=47) if is_packed else None

    def inflate(self, piece: bytes) -> bytes:
        try:
            return self._zlib.decompress(piece, MAX_BODY_BYTES) if self._zlib else piece
        except zlib.error:
            return b""
