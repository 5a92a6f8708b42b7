"""A server that someone else started."""

import os
from collections.abc import Iterable

from prefixbench.core.console import say
from prefixbench.core.engine_names import ANY_ENGINE, ENGINE_NAMES
from prefixbench.core.errors import RunError, UserError, unknown
from prefixbench.core.messages import Json
from prefixbench.engines.description import describe_attached
from prefixbench.engines.facts import Facts, facts_of
from prefixbench.engines.origin import Attached
from prefixbench.engines.parts import speaker_of
from prefixbench.models import is_weightless
from prefixbench.results.meta import ServerDescription
from prefixbench.servers.server import Server
from prefixbench.wire.client import Client

MOST_NAMED_MODELS = 8


class AttachedServer(Server):
    def _connect(self) -> Client:
        self.url = str(self.config.url)
        key = os.environ.get(self.config.api_key_env, "").strip()
        return Client(self.url, self.config.timeout_s, key, waits_out_limits=True)

    async def _open(self) -> None:
        models = {model["id"]: model for model in await self._models()}
        recognised = _recognised_engine(models.values())
        name = await self._choose_model(list(models), is_recognised=recognised is not None)
        facts = recognised or await self._greeted_engine() or facts_of(self.config.engine)
        if not recognised and facts.owner:  # the engine that the config names would have been recognised
            facts = facts_of(ANY_ENGINE)
        self._origin = Attached(facts, name)
        self.speaker = speaker_of(self._origin)
        self.resolved = await self.speaker.inspect(self.client, models.get(name, {}))

    async def _greeted_engine(self) -> Facts | None:
        page = await self.client.call("/")
        return next((facts for facts in map(facts_of, ENGINE_NAMES) if page and facts.greeting == page), None)

    async def _choose_model(self, names: list[str], is_recognised: bool) -> str:
        wanted = None if is_weightless(self.config.model) else self.config.model
        # llama.cpp answers to any name, so the run records the model that it really has.
        if len(names) == 1 and (is_recognised or not wanted):
            if wanted and wanted != names[0]:
                say(f"The server has only the model {names[0]}, so that is used")
            return names[0]
        if wanted:
            if is_recognised and wanted not in names:
                raise unknown("model", wanted, names)
            return wanted
        if not await self.client.reachable():
            raise RunError(f"Cannot connect to {self.url}: start the server, or correct the address.")
        listed = ", ".join(names[:MOST_NAMED_MODELS]) or f"none (is {self.config.api_key_env} set?)"
        raise UserError(f"Name the model with --model: the server lists {listed}.")

    def describe(self) -> ServerDescription:
        return describe_attached(self._origin, self.config, self.resolved)

    def failure(self, what: str) -> RunError:
        return RunError(f"{what}.")


def _recognised_engine(models: Iterable[Json]) -> Facts | None:
    owners = {model.get("owned_by") for model in models}
    for facts in map(facts_of, ENGINE_NAMES):
        if facts.owner and owners == {facts.owner}:
            return facts
    return None
