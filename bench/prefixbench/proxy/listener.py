"""A proxy's own server, which only this machine's programs may use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from prefixbench.core.console import say
from prefixbench.core.ports import LOOPBACK

MAX_BODY_BYTES = 512 << 20
# The last is how a container of Docker Desktop reaches this machine's loopback. No web site can own that name.
LOCAL_NAMES = (LOOPBACK, "localhost", "[::1]", "host.docker.internal")


def error_response(status: int, message: str) -> web.Response:
    """Makes an error that both OpenAI's and Anthropic's clients show to their user."""
    return web.json_response({"type": "error", "error": {"type": "api_error", "message": message}}, status=status)


def _foreign_header(request: web.Request) -> str | None:
    """Names the header that shows a request to come from a web page, which any site can make a browser send."""
    host = request.headers.get("Host", LOOPBACK).lower()
    name, _, port = host.rpartition(":")
    if (name if port.isdigit() else host) not in LOCAL_NAMES:
        return "Host"
    if any(origin.lower() != f"http://{host}" for origin in request.headers.getall("Origin", ())):
        return "Origin"
    # A browser sends no Origin when it fetches an image or a script.
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
        return "Sec-Fetch-Site"
    return None


@web.middleware
async def _local_only(request: web.Request, handler: Handler) -> web.StreamResponse:
    if header := _foreign_header(request):
        say(f"Refused a request with the foreign {header} '{request.headers[header][:100]}', as a web page may send it")
        return error_response(403, f"prefixbench refuses a foreign {header} header: use the base URL that it printed.")
    return await handler(request)


@asynccontextmanager
async def listening(handler: Handler, port: int) -> AsyncIterator[str]:
    """Serves every route with `handler`, and gives its URL. A client's disconnect cancels its handler."""
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_local_only])
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, auto_decompress=False, access_log=None, shutdown_timeout=1)
    try:
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, port, backlog=1024).start()
        yield f"http://{LOOPBACK}:{port}"
    finally:
        await runner.cleanup()
