"""Claude Code's session files: a tree of lines, with Anthropic's content blocks."""

from collections import defaultdict
from typing import Any

from prefixbench.core.messages import Json, Message
from prefixbench.core.requests import Call
from prefixbench.logs.base import Format, Log, digest
from prefixbench.logs.claude_attachments import attachment_blocks
from prefixbench.logs.transcript import Transcript
from prefixbench.wire.requests.messages import MessagesConverter
from prefixbench.wire.requests.parts import content_of, parts_of


class ClaudeCode(Format):
    def __init__(self, log: Log, name: str) -> None:
        super().__init__(log, name)
        self._threads: dict[str, Transcript] = {}  # "" is the main one
        # For each line: its thread, that thread's history, and how long it was after the line.
        self._lines: dict[str, tuple[Transcript, list[Message], int]] = {}
        self._calls: dict[str, Call] = {}
        self._seen: set[bytes] = set()
        # Attachments wait here, since none may stand between a tool call and its result.
        self._attached: defaultdict[Transcript, list[Message]] = defaultdict(list)
        self._converter = MessagesConverter()

    @staticmethod
    def claims(value: Json) -> bool:
        return (
            value.get("type") in ("user", "assistant")
            and "message" in value
            and bool(value.keys() & {"uuid", "sessionId"})
        )

    def read(self, value: Json) -> None:
        kind, uuid = value["type"], str(value.get("uuid"))
        parent = self._lines.get(str(value.get("parentUuid") or value.get("logicalParentUuid")))
        if (kind not in ("user", "assistant") and "uuid" not in value) or self._is_repeat(value):
            return
        thread = parent[0] if parent else self._thread(uuid if value.get("isSidechain") else "")
        if value.get("subtype") == "compact_boundary":
            thread.history = []
            self._attached[thread].clear()
        elif kind == "assistant":
            self._assistant(value, thread)
        elif kind == "user":
            messages = self._user_messages(value["message"]["content"])
            if messages and messages[0]["role"] == "user":
                if parent and _rewind(thread, *parent[1:]):
                    self._attached[thread].clear()
                self._add_attached(thread)
            for message in messages:
                thread.add(message, value.get("timestamp"))
        else:
            if kind == "attachment" and (blocks := attachment_blocks(value["attachment"])):
                self._attached[thread] += self._user_messages(blocks)
            if parent:  # a line that is not yet in the history only passes its parent on
                self._lines[uuid] = parent
                return
        self._lines[uuid] = thread, thread.history, len(thread.history)

    def _is_repeat(self, value: Json) -> bool:
        if "uuid" not in value:
            return False
        line = digest([value.get(key) for key in ("uuid", "type", "message", "attachment")])
        is_repeat = line in self._seen
        self._seen.add(line)
        return is_repeat

    def _thread(self, key: str) -> Transcript:
        if key not in self._threads:
            self._threads[key] = Transcript(self.log, f"{self.name}-subagent" if key else self.name)
        return self._threads[key]

    def _user_messages(self, content: Any) -> list[Message]:
        messages = self._converter.user(content)
        return [message | {"content": content_of(parts_of(message["content"]), "\n")} for message in messages]

    def _add_attached(self, thread: Transcript) -> None:
        for message in self._attached.pop(thread, ()):
            thread.add(message)

    def _assistant(self, value: Json, thread: Transcript) -> None:
        raw, time = value["message"], value.get("timestamp")
        if raw.get("model") == "<synthetic>":
            return
        message, usage = self._converter.assistant(raw["content"]), raw.get("usage")
        message_id = raw.get("id")
        if message_id in self._calls:  # one call spans several lines
            thread.extend(self._calls[message_id], message, time, usage)
            return
        self._add_attached(thread)
        call = thread.begin_call(message, time, usage) if message_id else thread.take(message, time, usage)
        if call and message_id:
            self._calls[message_id] = call
        if call and (message_id or "uuid" in value):
            # Some servers number their messages from 1, so the id alone does not show a repeat.
            self.log.identify(call, digest([message_id or value["uuid"], call.request.messages[-1], message]))

    def finish(self) -> None:
        self.log.note_unread(self._converter.unread)
        for key, thread in self._threads.items():
            thread.add_stand_in("claude subagent" if key else "claude")


def _rewind(thread: Transcript, history: list[Message], length: int) -> bool:
    """Goes back to an earlier line, as after an edited prompt, and tells whether that changed the history.

    Results of parallel calls hang off any of them.
    """
    while length < len(history) and history[length]["role"] == "tool":
        length += 1
    if history is thread.history and length == len(history):
        return False
    thread.history = history[:length]
    return True
