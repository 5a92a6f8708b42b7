"""Answers one model call with a strategy: the changed request, any recoveries, and the way back if those fail."""

from functools import partial

from prefixbench.core.messages import Json
from prefixbench.core.requests import Kind
from prefixbench.proxy import savings
from prefixbench.proxy.exchange import Exchange, Outcome
from prefixbench.proxy.guide import Guide
from prefixbench.proxy.journal import Entry
from prefixbench.proxy.model_call import ModelCall
from prefixbench.proxy.turn import Turn, fault_of
from prefixbench.wire.relays import RELAYS
from prefixbench.wire.relays.base import Relay

MOST_RECOVERIES = 4
# With these, a server may object to the change. llama.cpp gives 500 when a template refuses a history.
REFUSALS = (400, 413, 422, 500)


async def answer(guide: Guide, call: ModelCall) -> None:
    guide.make_way()
    if call.body is None:
        await call.pass_through(guide.journal)
        return
    try:
        turn = Turn(guide, call, call.body)
        body = await turn.begin()
    except Exception as error:  # a strategy is anyone's code
        await call.pass_through(guide.journal, fault_of(error))
        return
    rounds = _Rounds(guide, call, turn)
    if body is None:
        await rounds.send("turn", None, None)
    else:
        own_size = partial(savings.own_size, turn.given, turn.step.sent)
        await rounds.send_changed(body, RELAYS[call.api](call.body, turn.hidden_tools, own_size))


class _Rounds:
    def __init__(self, guide: Guide, call: ModelCall, turn: Turn) -> None:
        self._guide, self._call, self._turn = guide, call, turn
        self._is_settled = False

    async def send_changed(self, body: Json, relay: Relay) -> None:
        kind: Kind = "turn"
        while True:
            relay.begin_round(is_last=False)
            exchange = await self.send(kind, body, relay)
            if exchange.status in REFUSALS:
                fault = f"the server refused the changed request with {exchange.error}"
                break
            if not relay.goes_on:
                return
            kind = "recovery"
            if exchange.finish().error or relay.round > MOST_RECOVERIES:
                fault = "the model's recovery calls came to no end"
                break
            try:
                body = await self._turn.recover(exchange.finish())
            except Exception as error:  # a strategy is anyone's code
                fault = fault_of(error)
                break
        await self._send_clients_own(kind, relay, fault)

    async def _send_clients_own(self, kind: Kind, relay: Relay, fault: str) -> None:
        """Sends the client's own request after all. If its answer has begun, this one continues it."""
        call, exchange = self._call, Exchange(self._call.api)
        try:
            if kind == "turn":
                await call.passage.carry(call.unchanged_body, exchange)
            else:
                relay.begin_round(is_last=True)
                await call.passage.carry(call.body, exchange, relay)
        finally:
            outcome = self._turn.outcome(kind, exchange, self._turn.given)
            outcome.fault = fault
            if kind == "recovery":
                outcome.saved_tokens = -savings.cost_tokens(self._turn.cached_before, self._turn.given, outcome.reply)
            self._guide.journal.write(Entry(exchange, outcome, call.session, call.body), call.identifying)

    async def send(self, kind: Kind, body: Json | None, relay: Relay | None) -> Exchange:
        """Sends one round. A body of None leaves the request unchanged."""
        call, exchange = self._call, Exchange(self._call.api)
        compute_s = exchange.stream.sent_at - call.came_at - self._turn.waited_s if kind == "turn" else 0.0
        sent = self._turn.step.sent
        withheld = REFUSALS if body else ()
        settle = partial(self._settle, exchange, relay)
        try:
            await call.passage.carry(body or call.unchanged_body, exchange, relay, withheld, settle)
        finally:  # also when the client has left, as it may once it has read the last event
            settle()
            is_refused_turn = kind == "turn" and exchange.status in withheld
            outcome = self._turn.outcome("side" if is_refused_turn else kind, exchange, sent)
            outcome.changed, outcome.compute_s = body is not None, max(0.0, compute_s)
            outcome.saved_tokens = self._saved_tokens(outcome)
            came = call.body if body and kind == "turn" else None
            self._guide.journal.write(Entry(exchange, outcome, call.session, body or call.body, came), call.identifying)
        return exchange

    def _settle(self, exchange: Exchange, relay: Relay | None) -> None:
        if self._is_settled or (relay and relay.goes_on) or exchange.finish().error:
            return
        self._is_settled = True
        self._turn.settle(exchange.finish())

    def _saved_tokens(self, outcome: Outcome) -> int:
        turn = self._turn
        if outcome.kind == "recovery":
            return -savings.cost_tokens(turn.cached_before, turn.step.sent, outcome.reply)
        if not outcome.changed and turn.cached_before == turn.given_before:
            return 0
        return savings.saved_tokens(turn.given_before, turn.given, turn.cached_before, turn.step.sent, outcome.reply)
