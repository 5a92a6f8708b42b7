"""Codex's rollout files."""

from prefixbench.core.messages import Json, Message, split_system, text_of, user
from prefixbench.logs.base import Format, Log, digest, with_usage
from prefixbench.logs.transcript import Transcript
from prefixbench.wire.requests.parts import as_text, content_of, parts_of
from prefixbench.wire.requests.responses import ResponsesConverter

# Codex writes these user messages itself, so they begin no turn.
CONTEXT_OPENINGS = (
    "<environment_context>",
    "<user_instructions>",
    "# AGENTS.md instructions",
    "<turn_aborted>",
    "<user_shell_command>",
    "<skill>",
    "<subagent_notification>",
)
USAGE_NAMES = {
    "prompt_tokens": "input_tokens",
    "cached_tokens": "cached_input_tokens",
    "completion_tokens": "output_tokens",
}


class Codex(Format):
    def __init__(self, log: Log, name: str) -> None:
        super().__init__(log, name)
        self._begin_session()

    def _begin_session(self) -> None:
        self._transcript = Transcript(self.log, self.name)
        self._headers: list[Json] = []
        self._family: str | None = None  # the session that this one was forked from, or its own id
        self._items_digest = b""
        self._turn_starts: dict[int, Message] = {}  # by id
        self._total: object = None
        self._usage_comes_first = False  # as in Codex 0.40
        self._early_usage: Json | None = None  # of a call whose items are still to come

    @staticmethod
    def claims(value: Json) -> bool:
        return value.get("type") in ("session_meta", "response_item") and isinstance(value.get("payload"), dict)

    def read(self, value: Json) -> None:
        kind, payload = value["type"], value["payload"]
        if kind == "session_meta":
            self._header(value)
        elif kind == "response_item":
            self._item(payload, value.get("timestamp"))
        elif kind == "compacted":
            self._compact(payload)
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            self._roll_back(payload["num_turns"])
        elif kind == "event_msg" and payload.get("type") == "token_count" and payload.get("info"):
            self._count(payload["info"])

    def _header(self, value: Json) -> None:
        """A fork has its own header and then its parent's. A new header after some calls begins a joined file."""
        payload = value["payload"]
        is_known = any(header["payload"].get("id") == payload.get("id") for header in self._headers)
        if self._transcript.calls and (not is_known or value == self._headers[0]):
            self.finish()
            self._begin_session()
        self._headers.append(value)
        if not self._transcript.calls and (origin := payload.get("forked_from_id") or payload.get("id")):
            self._family = self.log.forked_from.get(origin, origin)
            self.log.forked_from[self._headers[0]["payload"].get("id")] = self._family
        text = (payload.get("base_instructions") or {}).get("text") or payload.get("instructions")
        if text and not self._transcript.history:
            self._transcript.add({"role": "system", "content": as_text(text)})

    def _item(self, item: Json, time: object) -> None:
        message = self._message(item)
        if message is None:
            return
        # A fork copies its parent's items with new times, so a call is known by all that led up to it.
        self._items_digest = digest([self._items_digest, message])
        call = self._transcript.take(message, time, self._early_usage)
        if message["role"] == "assistant":
            self._early_usage = None
        if call and self._family:
            self.log.identify(call, (self._family, self._items_digest))

    def _message(self, item: Json) -> Message | None:
        if item["type"] == "ghost_snapshot":
            return None
        converter = ResponsesConverter()
        message = converter.message(item)
        self.log.note_unread(converter.unread)
        if message is None:  # reasoning that is all encrypted still shows that a call was made
            return {"role": "assistant", "content": ""} if item["type"] == "reasoning" else None
        message["content"] = content_of(parts_of(message["content"]), "\n")
        if message["role"] == "user" and not text_of(message).lstrip().startswith(CONTEXT_OPENINGS):
            self._turn_starts[id(message)] = message
        elif message["role"] in ("system", "developer"):  # many templates refuse a late system message
            message["role"] = "user" if self._transcript.history else "system"
        return message

    def _compact(self, payload: Json) -> None:
        items = payload.get("replacement_history")
        kept = filter(None, map(self._message, items)) if items else [user(as_text(payload.get("message", "")))]
        self._transcript.history = [*split_system(self._transcript.history)[0], *kept]
        self._early_usage = None

    def _roll_back(self, turns: int) -> None:
        history = self._transcript.history
        starts = [place for place, message in enumerate(history) if id(message) in self._turn_starts]
        if starts and turns > 0:
            self._transcript.history = history[: starts[-turns:][0]]

    def _count(self, info: Json) -> None:
        if info["total_token_usage"] == self._total:  # some versions repeat each record
            return
        self._total, calls = info["total_token_usage"], self._transcript.calls
        usage = {ours: info["last_token_usage"].get(theirs) for ours, theirs in USAGE_NAMES.items()}
        if not calls:
            self._usage_comes_first = True
        if calls and calls[-1].reply.prompt_tokens is None:
            with_usage(calls[-1].reply, usage)
        elif self._usage_comes_first:
            self._early_usage = usage

    def finish(self) -> None:
        self._transcript.add_stand_in("codex")
