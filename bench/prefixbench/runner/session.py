"""One replayed conversation: sends its requests, and writes a record of each."""

import asyncio
from dataclasses import replace
from datetime import datetime, timedelta
from random import Random

from prefixbench.core.messages import Json
from prefixbench.core.requests import Call, Kind, Original, Reply, Request, Route, ScriptedReply
from prefixbench.core.scrubbing import scrubbed
from prefixbench.core.thinking import answer_only
from prefixbench.core.truncation import did_not_grow, too_short
from prefixbench.core.writer import Writer
from prefixbench.results.lines import Event, Failure, Prompt, Record
from prefixbench.results.prompts import REPLY_FIELDS, packed
from prefixbench.runner.arm_pass import Pass
from prefixbench.runner.credit import Exchange, reply_credit_tokens
from prefixbench.strategies import Host
from prefixbench.strategies.as_recorded import AsRecorded
from prefixbench.strategies.driver import Driver
from prefixbench.strategies.handoff import HEADINGS, laid_out

EPOCH = datetime(2026, 1, 1)
_RECORDED_FIELDS = (
    *REPLY_FIELDS,
    "total_s",
    "first_chunk_s",
    "queue_s",
    "prefill_s",
    "decode_s",
    "abandoned",
    "rate_limits",
    "rate_limit_s",
    "api",
)
RATE_LIMIT_WARNING = (
    "The server answered 429 to some requests (see rate_limits in requests.jsonl). They were sent again and the waits "
    "are not counted, but the load was lighter than asked for, and cached prompts may have expired."
)


class ServerLostError(Exception):
    """The server hung or went away, so the arm cannot go on."""


class Session:
    def __init__(self, arm_pass: Pass, conversation: str, slot: int | None = None) -> None:
        self.arm_pass = arm_pass
        self.conversation = conversation
        self.turn = 0
        self.has_stand_in = False
        self._slot = slot if arm_pass.arm.load.pin_slots else None
        self._last_slot = 0
        self._last_turn: Exchange | None = None
        self._previous: Request | None = None
        self._previous_tokens: int | None = None
        # Clocks and shuffles follow the seed, so that a rerun sends the same bytes.
        seed = f"{arm_pass.arm.workload.seed_of(arm_pass.repeat)} {conversation}"
        self._ticks = Random(f"{seed} clock")
        self._now = EPOCH + timedelta(days=self._ticks.uniform(0, 365))
        host = Host(arm_pass.backend.context, self._side_request, lambda: self._now, Random(seed), note=self._note)
        self.driver = Driver(arm_pass.arm.strategy.build(), host)
        self.host = self.driver.host

    async def prepare(self, request: Request) -> Request:
        self._now += timedelta(seconds=self._ticks.uniform(1, 20))
        return await self.driver.prepare(request)

    async def send(
        self,
        request: Request,
        script: ScriptedReply | None,
        kind: Kind = "turn",
        late_s: float = 0,
        is_live: bool = False,
        recorded: Call | None = None,
    ) -> Reply:
        """Sends a prepared request. Unless the model is live, `script` takes the place of what it writes."""
        arm_pass = self.arm_pass
        if kind == "turn" and self.turn == 0:
            arm_pass.add_opening(request, Route(self.conversation, self._slot, original=self._original(recorded)))
        reply = await self.exchange(request, kind, late_s, script, recorded)
        message = reply.message if is_live else (script or Reply()).message
        self._last_turn = Exchange(request, reply, message) if script else None
        self.driver.observe(request, replace(reply, message=message))
        arm_pass.result.acted = arm_pass.result.acted or self.driver.has_acted
        return reply

    def _original(self, recorded: Call | None) -> Original | None:
        """Only `as_recorded` is sure to send what the log's client sent."""
        if recorded and recorded.body and isinstance(self.driver.strategy, AsRecorded):
            return Original(recorded.api, recorded.body)
        return None

    async def ask(self, request: Request, kind: Kind) -> Reply:
        """Sends a request whose answer is needed, and gives that answer apart from any reasoning."""
        reply = await self.exchange(request, kind)
        may_end_in_thought = reply.starts_in_thought and reply.finish_reason == "length"
        return replace(reply, message=answer_only(reply.message, may_end_in_thought))

    async def pause(self, pause_s: float) -> float:
        """Lets the strategy work until the next turn is due. Gives how late that turn then is."""
        if pause_s <= 0:
            return 0.0
        due_s = self.arm_pass.elapsed_s + pause_s
        try:
            await asyncio.wait([self.driver.begin_pause()], timeout=pause_s)
        finally:
            await self.driver.end_pause()
        if not self.arm_pass.skips_idle_time:
            await asyncio.sleep(due_s - self.arm_pass.elapsed_s)
        return max(0.0, self.arm_pass.elapsed_s - due_s)

    async def _side_request(self, request: Request, kind: Kind) -> Reply:
        tokens = self.arm_pass.arm.scripted_summary_tokens
        if not tokens or kind not in ("summary", "estimator"):
            return await self.ask(request, kind)
        reply = await self.exchange(request.generating(tokens), kind)
        if reply.abandoned:
            return reply
        self.has_stand_in |= kind == "summary"
        writer = Writer(f"{self.conversation} {self.turn} summary")
        text = laid_out(*(writer.prose(tokens // len(HEADINGS) - 4) for _ in HEADINGS))
        return replace(reply, message={"role": "assistant", "content": text}, finish_reason="stop", scripted=True)

    def _note(self, kind: str, path: str, reason: str | None, freed_tokens: int) -> None:
        place: Json = {**self.arm_pass.place, "conversation": self.conversation, "turn": self.turn}
        self.arm_pass.write(Event(**place, kind=kind, path=path, reason=reason, freed_tokens=freed_tokens))

    async def exchange(
        self,
        request: Request,
        kind: Kind,
        late_s: float = 0,
        script: ScriptedReply | None = None,
        recorded: Call | None = None,
    ) -> Reply:
        """Sends any request of this conversation, and records it."""
        arm_pass, previous = self.arm_pass, self._previous
        place: Json = {**arm_pass.place, "conversation": self.conversation, "number": next(arm_pass.numbers)}
        arm_pass.write(Prompt(**place, **packed(request, previous)))
        self._previous = request
        slot = self._last_slot + 1 if request.cache == "wrong_slot" else self._slot
        may_be_abandoned = self.driver.is_paused and request.max_tokens > 1
        abandon = (lambda: self.driver.turn_is_due) if may_be_abandoned else None
        sent_s = arm_pass.elapsed_s
        original = self._original(recorded)
        reply = await arm_pass.backend.send(request, Route(self.conversation, slot, abandon, script, original))
        if not arm_pass.arm.load.overlapping:
            arm_pass.stopwatch.adjust(-reply.script_s - reply.rate_limit_s)
        if reply.rate_limits:
            arm_pass.warn(RATE_LIMIT_WARNING)
        if original and reply.why_chat:
            arm_pass.warn(f"Requests of the {original.api.title()} API were sent in chat form: {reply.why_chat}.")
        if kind == "turn":
            self._last_slot = reply.slot or 0
        if arm_pass.backend.may_truncate and not reply.error:
            stuck = previous and did_not_grow(previous, self._previous_tokens, request, reply)
            if stuck or too_short(request, reply):
                reply.error = f"the server cut the prompt to {reply.prompt_tokens:,} tokens: raise its context"
        self._previous_tokens = None if reply.error else reply.prompt_tokens
        self._record(request, reply, kind, place | {"sent_s": sent_s, "late_s": late_s})
        if reply.server_lost:
            raise ServerLostError(reply.error)
        return reply

    def _record(self, request: Request, reply: Reply, kind: Kind, fields: Json) -> None:
        arm_pass, background = self.arm_pass, self.driver.is_paused
        fields |= {name: getattr(reply, name) for name in _RECORDED_FIELDS}
        if kind not in ("turn", "probe", "side", "auxiliary") and not background:
            fields["held_s"] = reply.total_s
        if kind == "turn" and arm_pass.is_timed:
            fields["compute_s"] = self.driver.take_compute_s()
        if self._last_turn and kind != "probe":
            fields["credit_tokens"] = reply_credit_tokens(
                self._last_turn, request, reply, arm_pass.backend.block_tokens
            )
        fields = {name: round(value, 6) if isinstance(value, float) else value for name, value in fields.items()}
        error = reply.error
        if error and arm_pass.arm.workload.private and ": " in error:  # a server may quote the request
            arm_pass.write(Failure(**arm_pass.place, number=fields["number"], error=error))
            error = f"{error.partition(': ')[0]} (see text/failures.jsonl)"
        arm_pass.write(
            Record(
                strategy=arm_pass.arm.strategy.name,
                round=arm_pass.round,
                turn=self.turn,
                kind=kind,
                status="error" if error else "ok",
                error=error and scrubbed(error),
                background=background,
                **fields,
            )
        )
