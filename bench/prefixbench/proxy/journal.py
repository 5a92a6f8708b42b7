"""Where a proxy tells of each request: its log, the terminal, and a caller's function."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from prefixbench.core.console import say
from prefixbench.core.errors import RunError, several
from prefixbench.core.messages import Json
from prefixbench.proxy.exchange import Exchange, Outcome
from prefixbench.proxy.log_file import LogFile
from prefixbench.proxy.log_line import log_line, logged_fields
from prefixbench.strategies.events import EventKind, EventPath


@dataclass(frozen=True)
class Note:
    """Something that a strategy did, such as a compaction."""

    conversation: int
    turn: int
    kind: EventKind
    path: EventPath
    reason: str | None
    freed_tokens: int


@dataclass(frozen=True)
class Entry:
    exchange: Exchange
    outcome: Outcome
    session: str | None
    went: Json | None  # None if the body is no JSON object
    came: Json | None = None  # the client's body, where another went


class Journal:
    def __init__(
        self,
        log: LogFile | None,
        strategy: str | None,
        prints: bool,
        on_outcome: Callable[[Outcome], None] | None = None,
        on_note: Callable[[Note], None] | None = None,
    ) -> None:
        self._log, self._strategy, self._prints = log, strategy, prints
        self._on_outcome, self._on_note = on_outcome, on_note
        self.failure: RunError | None = None
        self.failed = asyncio.Event()
        self._requests = self._turns = self._changed = self._faults = self._saved_tokens = 0
        self._counted = self._prompt_tokens = self._cached_tokens = 0

    def say(self, text: str) -> None:
        if self._prints:
            say(text)

    def note(self, note: Note) -> None:
        reason = f" ({note.reason})" if note.reason else ""
        self.say(f"      {note.kind}: {note.path}{reason}, freed about {note.freed_tokens:,} tokens")
        if self._on_note:
            self._on_note(note)

    def write(self, entry: Entry, identifying: asyncio.Task[str | None]) -> None:
        """The line waits for the server's name. The client and the caller do not."""
        if self._on_outcome:
            self._on_outcome(entry.outcome)
        if identifying.done():
            self._write(entry, identifying.result())
        else:
            identifying.add_done_callback(lambda _: self._write(entry, identifying.result()))

    def _write(self, entry: Entry, server: str | None) -> None:
        if self.failure:
            return
        if entry.went is None:
            api = entry.exchange.api
            self.say(f"Not logged: a {api} request whose body cannot be read as a JSON object, plain or in gzip")
            return
        try:
            if self._log:
                line = log_line(entry.exchange, entry.session, entry.went, server)
                self._log.append(line | self._strategy_fields(entry))
        except RecursionError:
            self.say("Not logged: a request that is nested too deeply")
            return
        except RunError as error:
            self.failure = error
            self.failed.set()
            return
        self._count(entry.outcome)
        self.say(f"{self._requests:>4}  {self._summary(entry)}")
        for problem in dict.fromkeys(entry.exchange.stream.bad_counts):
            self.say(f"      The server sent a count that cannot be used: {problem}")

    def _strategy_fields(self, entry: Entry) -> Json:
        if self._strategy is None:
            return {}
        return {
            "strategy": self._strategy,
            "kind": entry.outcome.kind,
            "client_request": entry.came and logged_fields(entry.came),
            "strategy_error": entry.outcome.fault,
            "estimated_saved_tokens": entry.outcome.saved_tokens,
        }

    def _count(self, outcome: Outcome) -> None:
        self._requests += 1
        self._saved_tokens += outcome.saved_tokens
        if outcome.kind == "turn":
            self._turns += 1
            self._changed += outcome.changed
            self._faults += outcome.fault is not None
        if outcome.reply.prompt_tokens is not None and outcome.reply.cached_tokens is not None:
            self._counted += 1
            self._prompt_tokens += outcome.reply.prompt_tokens
            self._cached_tokens += outcome.reply.cached_tokens

    def _summary(self, entry: Entry) -> str:
        outcome, reply = entry.outcome, entry.outcome.reply
        counts = (reply.prompt_tokens, reply.cached_tokens)
        prompt, cached = ("unknown" if count is None else f"{count:,}" for count in counts)
        ttft = "unknown" if reply.ttft_s is None else f"{reply.ttft_s:.3f} s"
        words = [f"prompt {prompt}  cached {cached}  TTFT {ttft}"]
        if outcome.kind != "turn":
            words.append(outcome.kind)
        if self._strategy and (outcome.changed or outcome.saved_tokens):
            words.append(_saving(outcome.saved_tokens))
        elif self._strategy:
            words.append("unchanged")
        if outcome.fault:
            words.append(f"({outcome.fault})")
        if reply.abandoned:
            words.append("gave way")
        elif entry.exchange.error:
            words.append(entry.exchange.error)
        elif reply.error:  # what follows a colon is the server's own text, which may quote a key
            words.append(f"incomplete: {reply.error.partition(': ')[0]}")
        return "  ".join(words)

    def say_totals(self) -> None:
        if self._strategy is None:
            return
        self.say(
            f"{self._strategy} changed {self._changed:,} of {several(self._turns, 'request')}, "
            f"could not be applied to {self._faults:,}, and made {self._requests - self._turns:,} of its own."
        )
        if self._counted:
            self.say(
                f"The server counted {self._prompt_tokens:,} prompt tokens, {self._cached_tokens:,} of them cached, "
                f"in the {several(self._counted, 'request')} for which it gave both counts."
            )
        self.say(
            f"With its own requests paid for, it {_saving(self._saved_tokens)}. "
            "That is an estimate: the server never saw the agent's version of a changed request."
        )


def _saving(tokens: int) -> str:
    return f"{'saved' if tokens >= 0 else 'cost'} about {abs(tokens):,} uncached tokens"
