"""Makes one reply for the client out of the server's answers to a changed request."""

from prefixbench.core.requests import Api
from prefixbench.wire.relays.base import Relay
from prefixbench.wire.relays.chat import ChatRelay
from prefixbench.wire.relays.messages import MessagesRelay
from prefixbench.wire.relays.responses import ResponsesRelay

RELAYS: dict[Api, type[Relay]] = {"chat": ChatRelay, "responses": ResponsesRelay, "messages": MessagesRelay}
