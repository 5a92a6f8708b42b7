"""The three APIs in which agents call a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from prefixbench.core.requests import Api
from prefixbench.wire.chat_reader import ChatReader
from prefixbench.wire.messages_reader import MessagesReader
from prefixbench.wire.reader import Reader
from prefixbench.wire.responses_reader import ResponsesReader


@dataclass(frozen=True)
class Endpoint:
    path: str  # after the base URL, which usually ends in /v1
    reader: type[Reader]
    headers: Mapping[str, str] = field(default_factory=dict)  # what a client of this API must send


APIS: dict[Api, Endpoint] = {
    "chat": Endpoint("/chat/completions", ChatReader),
    "responses": Endpoint("/responses", ResponsesReader),
    "messages": Endpoint("/messages", MessagesReader, {"anthropic-version": "2023-06-01"}),
}


def api_at(path: str) -> Api | None:
    """Names the API that a POST to this path speaks, if it is one of the three."""
    return next((api for api, endpoint in APIS.items() if path.rstrip("/").endswith(endpoint.path)), None)
