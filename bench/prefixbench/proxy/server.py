"""The proxy behind `proxy` and `record`. Without a strategy, it passes every byte through."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from prefixbench.core.console import say
from prefixbench.core.messages import Json
from prefixbench.core.ports import free_port
from prefixbench.proxy import rounds
from prefixbench.proxy.exchange import Outcome
from prefixbench.proxy.guide import Guide
from prefixbench.proxy.journal import Journal, Note
from prefixbench.proxy.listener import listening
from prefixbench.proxy.log_file import LogFile
from prefixbench.proxy.model_call import ModelCall
from prefixbench.proxy.passage import Passage
from prefixbench.proxy.upstream import Upstream
from prefixbench.strategies import StrategySpec
from prefixbench.wire.apis import api_at

# Routes on which servers generate text in some other API than the three that are logged.
OTHER_MODEL_ROUTES = tuple(
    """/completions /completion /infill /generate /api/chat /invocations /complete /responses/compact
    :generateContent :streamGenerateContent""".split()
)
ADVICE = "set the agent to use Chat Completions, Responses or Messages over HTTP"


@dataclass
class Proxy:
    upstream: Upstream
    journal: Journal
    guide: Guide | None
    extra_body: Json
    root: str = ""  # the base URL for Anthropic's clients

    @property
    def url(self) -> str:
        """The base URL for OpenAI's clients."""
        return f"{self.root}/v1"

    async def forward(self, request: web.Request) -> web.StreamResponse:
        passage = Passage(self.upstream, request, await request.read())
        api = api_at(request.path) if request.method == "POST" else None
        if api is None:
            self._mention_if_unlogged(request)
            await passage.carry(None)
            return passage.finished()
        call = ModelCall(api, passage, self.upstream.identify(request.headers), self.extra_body)
        if self.guide:
            await rounds.answer(self.guide, call)
        else:
            await call.pass_through(self.journal)
        return passage.finished()

    def _mention_if_unlogged(self, request: web.Request) -> None:
        if request.headers.get("Upgrade", "").lower() == "websocket":
            what = f"a WebSocket upgrade at {request.path}, which is passed on as a plain request"
        elif request.method == "POST" and request.path.rstrip("/").endswith(OTHER_MODEL_ROUTES):
            what = f"a model call to {request.path}"
        else:
            return
        self.journal.say(f"Not logged: {what}; {ADVICE}")


@asynccontextmanager
async def proxying(
    url: str,
    strategy: StrategySpec | None = None,
    *,
    context_tokens: int | None = None,
    out: Path | None = None,
    port: int | None = None,
    extra_body: Json | None = None,
    extra_headers: Mapping[str, str] | None = None,
    on_outcome: Callable[[Outcome], None] | None = None,
    on_note: Callable[[Note], None] | None = None,
    prints: bool = False,
) -> AsyncIterator[Proxy]:
    """Runs a proxy for the server at `url`, on this event loop.

    Every model request gets the fields of `extra_body`, and every request `extra_headers`, in place of the client's.
    `on_outcome` hears of each request to the model when it has ended, and `on_note` of what the strategy did.
    """
    port = free_port(port)
    async with AsyncExitStack() as stack:
        log = LogFile(out) if out else None
        if log:
            stack.callback(log.close)
        journal = Journal(log, strategy.label if strategy else None, prints, on_outcome, on_note)
        stack.callback(journal.say_totals)
        upstream = Upstream(url, extra_headers or {})
        stack.push_async_callback(upstream.close)  # which lets the lines that wait for the server's name be written
        guide = Guide(strategy, upstream, journal, context_tokens) if strategy else None
        if guide:
            stack.push_async_callback(guide.close)
        proxy = Proxy(upstream, journal, guide, extra_body or {})
        proxy.root = await stack.enter_async_context(listening(proxy.forward, port))
        yield proxy
    if journal.failure:
        raise journal.failure


async def serve(
    url: str,
    out: Path | None,
    port: int | None,
    strategy: StrategySpec | None = None,
    context_tokens: int | None = None,
) -> None:
    """Prints the base URLs, and runs until it is cancelled or the log cannot be written."""
    async with proxying(url, strategy, context_tokens=context_tokens, out=out, port=port, prints=True) as proxy:
        if strategy:
            say(f"Applying {strategy.label}.")
        if out:
            say(f"Recording to {out}.")
        say("Give your agent its base URL, and stop with Ctrl-C.")
        say(f"Base URL for OpenAI clients (Chat Completions, Responses): {proxy.url}")
        say(f"Base URL for Anthropic clients (Messages):                 {proxy.root}")
        print(proxy.url, flush=True)
        await proxy.journal.failed.wait()
