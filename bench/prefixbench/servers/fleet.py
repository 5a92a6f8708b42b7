"""One server or several replicas, as one backend."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core.dispatch import Dispatcher
from prefixbench.core.requests import Reply, Request, Route
from prefixbench.servers.launched import LaunchedServer
from prefixbench.servers.router import Router
from prefixbench.servers.server import Server


@dataclass
class Fleet:
    servers: Sequence[Server]
    dispatcher: Dispatcher
    router: Router | None
    context: int
    may_truncate: bool
    block_tokens: int | None

    async def send(self, request: Request, route: Route) -> Reply:
        """Sends a request, and then leaves the route's scripted reply in the cache of the server that answered."""
        replica = 0 if self.router else self.dispatcher.choose(route.conversation)
        began_at = time.perf_counter()
        # These come first, so that no other request can take the slot while they are made.
        script_tokens = await self.servers[replica].script_tokens(request, route.script)
        tokenised_at = time.perf_counter()
        if self.router:
            reply = await self._send_through(self.router, request, route)
        else:
            reply = await self.servers[replica].send(request, route)
            reply.replica = replica if len(self.servers) > 1 else None
        answered_at = time.perf_counter()
        if script_tokens and (reply.replica is not None or len(self.servers) == 1):
            await self.servers[reply.replica or 0].cache_script(script_tokens, request, reply)
        reply.script_s = (tokenised_at - began_at) + (time.perf_counter() - answered_at)
        return reply

    async def _send_through(self, router: Router, request: Request, route: Route) -> Reply:
        client = router.client.bound(router.headers(route.conversation), route.abandon)
        reply = await self.servers[0].send(request, route, client)
        names = [server.setup.replica_name for server in self.servers if isinstance(server, LaunchedServer)]
        if reply.extras.get("model") in names:
            reply.replica = names.index(reply.extras["model"])
        return reply


@asynccontextmanager
async def fleet_of(servers: Sequence[Server], config: ServerConfig, router_log: Path) -> AsyncIterator[Fleet]:
    """A router remembers past requests, so each arm gets a new one."""
    router = Router(config, [server.url for server in servers], router_log) if config.router else None
    try:
        if router:
            await router.process.wait_until(router.ready, config.timeout_s)
        dispatcher = Dispatcher(len(servers), config.routing == "sticky")
        context, truncates = min(s.context for s in servers), any(s.facts.may_truncate for s in servers)
        yield Fleet(servers, dispatcher, router, context, truncates, servers[0].resolved.block_tokens)
    finally:
        if router:
            await router.stop()
