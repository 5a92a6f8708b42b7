"""One request of a client, taken through the strategy: before it is sent, after its reply, and in the pause."""

import asyncio
import time
from dataclasses import fields, replace

from prefixbench.core.messages import Json, Message, with_text
from prefixbench.core.requests import Kind, Reply, Request
from prefixbench.proxy import following, recovery, savings
from prefixbench.proxy.exchange import Exchange, Outcome
from prefixbench.proxy.guide import Guide
from prefixbench.proxy.journal import Entry, Note
from prefixbench.proxy.model_call import ModelCall
from prefixbench.proxy.steps import NO_REQUEST, SharedReply, SharedRequest, Step
from prefixbench.strategies import Host
from prefixbench.strategies.driver import Driver, differ, respell_reply
from prefixbench.strategies.events import EventKind, EventPath
from prefixbench.wire.editors import EDITORS
from prefixbench.wire.editors.base import NotEditableError


class Turn:
    """Any method but `settle` raises what the strategy raises. No remembered step is harmed by that."""

    step: Step
    driver: Driver

    def __init__(self, guide: Guide, call: ModelCall, body: Json) -> None:
        self._guide, self._call = guide, call
        self._editor = EDITORS[call.api](body)
        request = call.passage.request
        self._client = following.Client.of(call.api, request.headers, request.query_string, body)
        read = self._editor.request
        self.given: Request = SharedRequest(**{each.name: getattr(read, each.name) for each in fields(read)})
        self.given_before = self.cached_before = NO_REQUEST  # the previous turn's, for the estimate of the saving
        self.hidden_tools: set[str] = set()
        self.waited_s = 0.0  # for the server, before the request could be sent
        self._history: Request = self.given  # with the recoveries that the client never saw
        self._replies: list[Message] = []
        self._recovered: list[Message] = []
        self._has_asked = self._is_paused = False

    async def begin(self) -> Json | None:
        """Gives the body to send, or None if the strategy leaves the request as it is."""
        began_at = time.perf_counter()
        context_tokens = await self._guide.context_for(self._editor.body, self._call.identifying)
        self.waited_s += time.perf_counter() - began_at
        await self._find_step()
        retry_key = self._client, "prepared", self.step.lineage
        prepared_before = self._guide.steps.find(retry_key)
        if prepared_before:
            self.step = prepared_before[-1].fork()
        step = self.step
        host = Host(context_tokens, self._ask, archive=step.archive, note=self._note)
        self.driver = Driver(step.strategy, host)
        self._history = recovery.with_recoveries(self.given, step.recoveries)
        if not prepared_before:
            step.sent = await self.driver.prepare(self._history)
        if self._has_asked:  # a retry is not to pay for another summary
            self._guide.steps.add(step.fork(), [retry_key])
        self.cached_before = step.cached
        self.hidden_tools = recovery.added_tools(self.given, step.sent)
        return self._editor.write(step.sent) if differ(self.given, step.sent) else None

    async def _find_step(self) -> None:
        guide = self._guide
        hashes = following.prefix_hashes(self.given.messages)
        found = following.find(guide.steps, self._client, self.given, hashes)
        if found and found.step.pause:
            found.step.pause.cancel()
            await asyncio.wait([found.step.pause])
        if found and found.step.given.messages:  # a step that was forgotten meanwhile has none
            parent = found.step
            step = parent.fork()
            if found.echo and found.echo != parent.reply.message:
                respell_reply(step.strategy, parent.sent, replace(parent.reply, message=found.echo))
            step.parent, step.turn = parent, parent.turn + 1
            step.ancestors = (*parent.ancestors[-8:], parent.lineage)
            parent.is_continued = True
            self.given_before, self.given = parent.given, following.sharing_messages(self.given, parent.given)
        else:
            step = Step(guide.strategy.build(), next(guide.conversation_numbers))
        step.given, step.given_hash = self.given, hashes[-1]
        step.lineage = following.lineage(step.lineage, hashes[-1], self.given)
        self.step = step

    async def recover(self, reply: Reply) -> Json:
        """Answers the hidden calls of a reply, and gives the body of the next round."""
        step = self.step
        self.driver.observe(step.sent, reply)
        self._replies.append(reply.message)
        self._recovered += recovery.answered(reply.message, self.hidden_tools, step.archive)
        self._note(EventKind.LOOKUP, EventPath.RECOVERY, None, 0)
        self.cached_before = step.cached = step.sent
        longer = replace(self._history, messages=[*self._history.messages, *self._recovered])
        step.sent = await self.driver.prepare(longer)
        return self._editor.write(step.sent)

    def settle(self, reply: Reply) -> None:
        """Remembers the step that ends with this reply, and starts the strategy's pause."""
        step = self.step
        step.cached, step.reply = step.sent, SharedReply.of(reply)
        step.shown = recovery.shown_reply([*self._replies, reply.message], self.hidden_tools)
        step.call_ids = following.call_ids(step.shown)
        # A hidden call beside the agent's own is answered too, and the model sees that in its next turn.
        recovered = self._recovered + recovery.answered(reply.message, self.hidden_tools, step.archive)
        if recovered:
            place = len(self.given.messages), following.reply_mark(step.shown)
            step.recoveries[place] = recovery.without_words(recovered)
        try:
            self.driver.observe(step.sent, step.reply)
        except Exception as error:  # a strategy is anyone's code
            self._guide.journal.say(f"      After the reply, {fault_of(error)}. The conversation starts afresh.")
            return
        self._guide.steps.add(step, following.keys_of(self._client, step.shown))
        self._is_paused = True
        step.pause = self.driver.begin_pause()
        self._guide.pauses.add(step.pause)
        step.pause.add_done_callback(self._end_pause)

    def _end_pause(self, pause: asyncio.Task[None]) -> None:
        self._guide.pauses.discard(pause)
        self.step.pause = None
        if not pause.cancelled() and (error := pause.exception()):
            self._guide.journal.say(f"      In a pause, {fault_of(error)}.")

    def outcome(self, kind: Kind, exchange: Exchange, request: Request) -> Outcome:
        step = self.step
        return Outcome(kind, exchange.finish(), exchange.stream.sent_at, step.conversation, step.turn, request=request)

    async def _ask(self, request: Request, kind: Kind) -> Reply:
        """Sends a side request in the client's API, with the client's key."""
        self._has_asked = True
        # One that was closed may have left just its prompt in a slot, and llama.cpp can abort if that comes again.
        while (prompt_hash := following.prefix_hashes(request.messages)[-1]) in self._guide.abandoned:
            request = replace(request, messages=[*request.messages[:-1], with_text(request.messages[-1], after=" .")])
        body = self._editor.write_side_request(request)
        exchange = Exchange(self._call.api)
        try:
            await self._call.passage.ask(body, exchange)
        finally:
            outcome = self.outcome(kind, exchange, request)
            outcome.background = self._is_paused
            outcome.saved_tokens = -savings.cost_tokens(self.step.cached, request, outcome.reply)
            self.waited_s += outcome.reply.total_s or 0
            if outcome.reply.abandoned:
                self._guide.abandoned.append(prompt_hash)
            elif kind == "prewarm" and not outcome.reply.error:
                self.step.cached = request
            self._guide.journal.write(Entry(exchange, outcome, self._call.session, body), self._call.identifying)
        return outcome.reply

    def _note(self, kind: EventKind, path: EventPath, reason: str | None, freed_tokens: int) -> None:
        self._guide.journal.note(Note(self.step.conversation, self.step.turn, kind, path, reason, freed_tokens))


def fault_of(error: BaseException) -> str:
    if isinstance(error, NotEditableError):
        return f"no strategy can be applied, as {error}"
    return f"the strategy failed with {type(error).__name__}: {str(error)[:200]}"
