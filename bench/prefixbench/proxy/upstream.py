"""The server behind a proxy."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager

import aiohttp
from aiohttp import web
from yarl import URL

from prefixbench.core.messages import Json
from prefixbench.wire.client import KEEPALIVE_S
from prefixbench.wire.reader import MISSHAPEN
from prefixbench.wire.usage import read_count

HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "host", "expect"}
HOP_BY_HOP |= {"proxy-authorization", "proxy-authenticate"}
KEY_HEADERS = ("Authorization", "X-Api-Key")
SERVERS_BY_OWNER = {"llamacpp": "llamacpp", "vllm": "vllm", "sglang": "sglang", "library": "ollama", "ollama": "ollama"}
BATCHING_SERVERS = ("vllm", "sglang")
# These describe the bytes of the client's body, or would let the answer come in a form that cannot be edited.
BODY_HEADERS = ("content-length", "content-encoding", "accept-encoding")
IDENTIFY_TIMEOUT = aiohttp.ClientTimeout(total=3)


def passed_on(headers: Mapping[str, str], but: Collection[str] = ()) -> list[tuple[str, str]]:
    dropped = HOP_BY_HOP.union(but)
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


class Upstream:
    def __init__(self, url: str, extra_headers: Mapping[str, str]) -> None:
        self.root = url.removesuffix("/v1")
        self.name: str | None = None  # the kind of server, once it is known
        self.is_slow_to_identify = False
        self._extra_headers = extra_headers
        self._contexts: dict[str, int] = {}  # in tokens, by model
        self._identified = False
        self._asking: asyncio.Task[str | None] | None = None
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

    async def send(self, request: web.BaseRequest, body: bytes, is_rewritten: bool = False) -> aiohttp.ClientResponse:
        """Passes a request on, and returns when the headers of its answer have come."""
        url = URL(self.root + request.rel_url.raw_path_qs, encoded=True)
        replaced = [*map(str.lower, self._extra_headers), *(BODY_HEADERS if is_rewritten else ())]
        headers = [*passed_on(request.headers, but=replaced), *self._extra_headers.items()]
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

    def identify(self, client_headers: Mapping[str, str]) -> asyncio.Task[str | None]:
        """Finds `name` in the background, unless it is known. A server that needs a key gets the client's."""
        if self._asking is None or (self._asking.done() and not self._identified):
            keys = {name: client_headers[name] for name in KEY_HEADERS if name in client_headers}
            self._asking = asyncio.create_task(self._ask_for_facts({**keys, **self._extra_headers}))
        return self._asking

    @property
    def runs_many_at_once(self) -> bool:
        return self.name in BATCHING_SERVERS

    def context_tokens(self, model: str) -> int | None:
        """Gives a model's context, or the smallest one for a name that the server does not list."""
        return self._contexts.get(model) or min(self._contexts.values(), default=None)

    async def _ask_for_facts(self, headers: dict[str, str]) -> str | None:
        self.name = None
        try:
            async with self._get("/v1/models", headers) as response:
                self._identified = response.status in (200, 404)
                models = (await response.json(content_type=None))["data"]
            self.name = _server_name(models)
            sizes = {str(model.get("id")): read_count(model, "max_model_len") for model in models}
            if self.name == "llamacpp":
                async with self._get("/props", headers) as response:
                    sizes = {
                        "": read_count(await response.json(content_type=None), "default_generation_settings.n_ctx")
                    }
            self._contexts = {model: tokens for model, tokens in sizes.items() if tokens}
        except TimeoutError:
            self.is_slow_to_identify = True
        except (aiohttp.ClientError, *MISSHAPEN):
            pass
        return self.name

    def _get(self, path: str, headers: dict[str, str]) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.get(self.root + path, headers=headers, timeout=IDENTIFY_TIMEOUT, allow_redirects=False)


def _server_name(models: list[Json]) -> str | None:
    names = {SERVERS_BY_OWNER.get(model.get("owned_by", "")) for model in models}
    if names == {"ollama", None}:  # Ollama gives a model's publisher as its owner
        return "ollama"
    return names.pop() if len(names) == 1 else None
