"""The session files of pi and of OpenClaw, which is built on it: a tree of entries."""

from dataclasses import dataclass, field
from typing import Any

from prefixbench.core.messages import Json, Message, as_message, text_of, user
from prefixbench.logs.base import FAILED, Format, Log, checked_depth, digest, seconds_of
from prefixbench.logs.transcript import Transcript
from prefixbench.wire.requests.parts import chat_tool, content_of, function_call, inline_image_part, parts_of

INPUT_COUNTS = ("input", "cacheRead", "cacheWrite")
FINISH_REASONS = {"stop": "stop", "toolUse": "tool_calls", "length": "length"}
NOT_MODELS = ("delivery-mirror", "gateway-injected")  # OpenClaw's names for text that it writes itself


@dataclass(frozen=True)
class _Entry:
    id: str
    parent: "_Entry | None"
    message: Message | None  # what it adds to the history
    change: Json  # the entry itself, if it changes the system prompt or earlier messages


@dataclass
class _Context:
    """What the model is sent after the entries of one branch."""

    entries: list[tuple[str, Message | None]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    sections: dict[str, str | None] = field(default_factory=dict)
    tools: dict[str, Json] = field(default_factory=dict)
    system: Message | None = None

    def messages(self) -> list[Message]:
        return list(filter(None, [self.system, *(message for _, message in self.entries)]))

    def apply(self, entry: _Entry) -> None:
        change, kind = entry.change, entry.change.get("type")
        if kind == "compaction":
            ids = [entry_id for entry_id, _ in self.entries]
            first_kept = str(change.get("firstKeptEntryId", change.get("firstKeptEntryIndex")))
            kept = self.entries[ids.index(first_kept) :] if first_kept in ids else []
            self.entries = [(entry.id, entry.message), *kept]
            if change.get("systemMessage"):
                self.texts, self.sections, self.tools = [], {}, {}
                self._patch_system(change["systemMessage"])
            return
        if kind == "context_edit":
            for place, (entry_id, message) in enumerate(self.entries):
                if entry_id == change["targetId"] and message:
                    self.entries[place] = entry_id, _edited(message, change["edit"])
        elif kind == "message":
            self._patch_system(change["message"])
        self.entries.append((entry.id, entry.message))

    def _patch_system(self, patch: Json) -> None:
        self.texts.append(text_of(as_message(patch)))
        self.sections |= patch.get("sections") or {}
        for tool in patch.get("toolsRemoved") or ():
            self.tools.pop(tool["name"], None)
        for tool in patch.get("toolsAdded") or ():
            self.tools[tool["name"]] = chat_tool(tool["name"], tool.get("description"), tool.get("parameters"))
        text = "\n\n".join(filter(None, [*self.texts, *self.sections.values()]))
        self.system = {"role": "system", "content": text} if text else None


def _edited(message: Message, edit: Message | None) -> Message | None:
    """Replaces all that a message says, or removes it."""
    if not edit:
        return None
    return as_message({**edit, **{key: value for key, value in message.items() if key in ("role", "tool_call_id")}})


class Pi(Format):
    def __init__(self, log: Log, name: str) -> None:
        super().__init__(log, name)
        self._transcript = Transcript(log, name)
        self._entries: dict[str, _Entry] = {}
        self._context = _Context()
        self._leaf: _Entry | None = None

    @staticmethod
    def claims(value: Json) -> bool:
        if value.get("type") == "session":
            return "id" in value and bool(value.keys() & {"cwd", "version"})
        return value.get("type") == "message" and "parentId" in value and isinstance(value.get("message"), dict)

    def read(self, value: Json) -> None:
        if value["type"] == "session":
            if self._entries:  # files that were joined into one
                self.finish()
                self._transcript = Transcript(self.log, self.name)
                self._entries, self._context, self._leaf = {}, _Context(), None
            return
        # The first version of the format has no ids, and an entry whose parent is lost follows the line before.
        parent = None if value.get("parentId", "") is None else self._entries.get(value.get("parentId", ""), self._leaf)
        if parent is not self._leaf:
            self._go_to(parent)
        message, change = self._contribution(checked_depth(value))
        entry = _Entry(str(value.get("id", len(self._entries) + 1)), parent, message, change)
        self._context.apply(entry)
        self._entries[entry.id] = self._leaf = entry
        self._transcript.advance(value.get("timestamp"))

    def _go_to(self, leaf: _Entry | None) -> None:
        self._context, self._leaf = _Context(), leaf
        branch = []
        while leaf:
            branch.append(leaf)
            leaf = leaf.parent
        for entry in reversed(branch):
            self._context.apply(entry)

    def _contribution(self, value: Json) -> tuple[Message | None, Json]:
        """Gives the message that an entry adds, and the change that it makes."""
        kind = value["type"]
        if kind == "compaction":
            return _summary(value), value
        if kind == "branch_summary":
            return _summary(value), {}
        if kind == "custom_message":
            return self._message("user", value["content"]), {}
        if kind == "context_edit":
            new = value["replacement"]
            content = new["content"] if isinstance(new, dict) else new
            return None, value | {"edit": None if new is None else self._message("user", content)}
        if kind != "message":
            return None, {}
        raw = value["message"]
        if raw["role"] == "system":
            return None, value
        if raw["role"] == "assistant":
            return self._reply(raw, value), {}
        return self._input(raw), {}

    def _input(self, raw: Json) -> Message | None:
        role = raw["role"]
        if role == "toolResult":
            return self._message("tool", raw["content"]) | {"tool_call_id": str(raw["toolCallId"])}
        if role == "bashExecution":
            return None if raw.get("excludeFromContext") else user(f"Ran `{raw['command']}`\n{raw.get('output', '')}")
        if role in ("branchSummary", "compactionSummary"):
            return _summary(raw)
        return self._message("user", raw["content"])

    def _message(self, role: str, content: Any) -> Message:
        parts, thoughts, calls = [], [], []
        for block in parts_of(content):
            if block["type"] == "text":
                parts += parts_of(block["text"])
            elif block["type"] == "image" and "data" in block:
                parts.append(inline_image_part(block.get("mimeType"), block["data"]))
            elif block["type"] == "thinking":
                thoughts.append(block["thinking"])
            elif block["type"] == "toolCall":
                calls.append(function_call(block["id"], block["name"], block.get("arguments")))
            else:
                self.log.note_unread([str(block["type"])])
        message: Message = {"role": role, "content": content_of(parts, "\n")}
        if any(thoughts):
            message["reasoning_content"] = "\n".join(thoughts)
        if calls:
            message["tool_calls"] = calls
        return message

    def _reply(self, raw: Json, value: Json) -> Message | None:
        """Logs the call. pi never sends back a reply that failed or was stopped."""
        if raw.get("model") in NOT_MODELS:
            return None
        if raw.get("stopReason") == "error":
            self.log.counts[FAILED] += 1
            return None
        message, transcript = self._message("assistant", raw["content"]), self._transcript
        transcript.history, transcript.tools = self._context.messages(), tuple(self._context.tools.values())
        if call := transcript.begin_call(message, value.get("timestamp"), _usage(raw.get("usage") or {})):
            call.model, call.reply.finish_reason = (
                str(raw.get("model") or ""),
                FINISH_REASONS.get(raw.get("stopReason", "")),
            )
            began_s, ended_s = seconds_of(raw.get("timestamp")), seconds_of(value.get("timestamp"))
            if began_s and ended_s and began_s <= ended_s:
                call.sent_s, call.reply.total_s = began_s, ended_s - began_s
            if value.get("timestamp"):
                self.log.identify(call, digest([value.get("id"), value["timestamp"], raw]))
        return None if raw.get("stopReason") == "aborted" else message

    def finish(self) -> None:
        if not self._transcript.tools:
            self._transcript.add_stand_in("pi")


def _summary(entry: Json) -> Message:
    return user(f"<summary>\n{entry['summary']}\n</summary>")


def _usage(usage: Json) -> Json | None:
    """pi writes zeros where the server gave no counts."""
    prompt_tokens = sum(usage.get(key) or 0 for key in INPUT_COUNTS)
    if not prompt_tokens:
        return None
    return {
        "prompt_tokens": prompt_tokens,
        "cached_tokens": usage.get("cacheRead"),
        "completion_tokens": usage.get("output"),
    }
