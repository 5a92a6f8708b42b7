"""The server behind a proxy."""

import asyncio
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from yarl import URL

from prefixbench.wire.client import KEEPALIVE_S
from prefixbench.wire.reader import MISSHAPEN

HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
HOP_BY_HOP |= {"proxy-authorization", "proxy-authenticate"}
KEY_HEADERS = ("Authorization", "X-Api-Key")
SERVERS_BY_OWNER = {"llamacpp": "llamacpp", "vllm": "vllm", "sglang": "sglang", "library": "ollama", "ollama": "ollama"}
IDENTIFY_TIMEOUT = aiohttp.ClientTimeout(total=3)


def passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in HOP_BY_HOP]


class Upstream:
    def __init__(self, url: str) -> None:
        self.root = url.removesuffix("/v1")
        self.name: str | None = None  # the kind of server, once it is known
        self._identified = False
        self._asking: asyncio.Task[None] | None = None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        )

    async def close(self) -> None:
        if self._asking:
            await asyncio.wait([self._asking])  # returns only after its other callbacks have run
        await self._session.close()

    async def send(self, request: web.BaseRequest, body: bytes) -> aiohttp.ClientResponse:
        """Passes a request on, and returns when the headers of its answer have come."""
        url = URL(self.root + request.rel_url.raw_path_qs, encoded=True)
        headers = passed_on(request.headers)
        if url.scheme == "http":  # llama.cpp drops a connection after a stream, though it says keep-alive
            headers.append(("Connection", "close"))
        payload = aiohttp.BytesPayload(body, content_type=request.headers.get("Content-Type")) if body else None
        try:
            return await self._session.request(
                request.method, url, headers=headers, data=payload, allow_redirects=False
            )
        except aiohttp.ClientConnectorError:
            self._identified = False  # another server may come up in its place
            raise

    def identify(self, client_headers: Mapping[str, str]) -> asyncio.Task[None]:
        """Finds `name` in the background, unless it is known. A server that needs a key gets the client's."""
        if self._asking is None or (self._asking.done() and not self._identified):
            keys = {name: client_headers[name] for name in KEY_HEADERS if name in client_headers}
            self._asking = asyncio.create_task(self._ask_for_owner(keys))
        return self._asking

    async def _ask_for_owner(self, headers: dict[str, str]) -> None:
        self.name = None
        try:
            async with self._session.get(
                f"{self.root}/v1/models", headers=headers, timeout=IDENTIFY_TIMEOUT, allow_redirects=False
            ) as response:
                self._identified = response.status in (200, 404)
                models = (await response.json(content_type=None))["data"]
            names = {SERVERS_BY_OWNER.get(model.get("owned_by")) for model in models}
        except (aiohttp.ClientError, TimeoutError, *MISSHAPEN):
            return
        if len(names) == 1:
            self.name = names.pop()
        elif names == {"ollama", None}:  # Ollama gives a model's publisher as its owner
            self.name = "ollama"
