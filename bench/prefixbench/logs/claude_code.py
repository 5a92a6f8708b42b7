"""Claude Code's session files: a tree of lines, with Anthropic's content blocks."""

from typing import Any

from prefixbench.chat import Call, Json, Message, tool_result, user
from prefixbench.logs.base import Format, Log, Transcript, as_text, function_call

INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class ClaudeCode(Format):
    def __init__(self, log: Log, name: str) -> None:
        super().__init__(log, name)
        self._threads: dict[str, Transcript] = {}  # "" is the main one
        # For each line: its thread, that thread's history, and how long it was after the line.
        self._lines: dict[str, tuple[Transcript, list[Message], int]] = {}
        self._calls: dict[str, Call] = {}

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
        if kind not in ("user", "assistant") and "uuid" not in value:
            return
        thread = parent[0] if parent else self._thread(uuid if value.get("isSidechain") else "")
        if value.get("subtype") == "compact_boundary":
            thread.history = []
        elif kind == "assistant":
            self._assistant(value, thread)
        elif kind == "user":
            messages = self._user_messages(value["message"]["content"])
            if parent and messages and messages[0]["role"] == "user":
                _rewind(thread, *parent[1:])
            for message in messages:
                thread.add(message, value.get("timestamp"))
        elif parent:  # a line that the model never sees only passes its parent on
            self._lines[uuid] = parent
            return
        self._lines[uuid] = thread, thread.history, len(thread.history)

    def _thread(self, key: str) -> Transcript:
        if key not in self._threads:
            self._threads[key] = Transcript(self.log, f"{self.name}-subagent" if key else self.name)
        return self._threads[key]

    def _text(self, content: Any) -> str:
        if not isinstance(content, list):
            return as_text(content or "")
        self.log.counts["An image is replaced by a word"] += sum(block["type"] == "image" for block in content)
        return "\n".join(
            as_text(block.get("text") or "") if block["type"] == "text" else f"[{block['type']}]" for block in content
        )

    def _user_messages(self, content: Any) -> list[Message]:
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        results = [block for block in blocks if block["type"] == "tool_result"]
        others = [block for block in blocks if block["type"] != "tool_result"]
        messages = [tool_result(str(block["tool_use_id"]), self._text(block.get("content"))) for block in results]
        return messages + ([user(self._text(others))] if others else [])

    def _assistant(self, value: Json, thread: Transcript) -> None:
        raw = value["message"]
        if raw.get("model") == "<synthetic>":
            return
        blocks = raw["content"] if isinstance(raw["content"], list) else [{"type": "text", "text": raw["content"]}]
        message: Message = {"role": "assistant", "content": self._text([b for b in blocks if b["type"] == "text"])}
        if thoughts := [block["thinking"] for block in blocks if block.get("thinking")]:
            message["reasoning_content"] = "\n".join(thoughts)
        if calls := [function_call(b["id"], b["name"], b.get("input")) for b in blocks if b["type"] == "tool_use"]:
            message["tool_calls"] = calls
        if usage := raw.get("usage"):
            prompt_tokens = (
                None if usage.get("input_tokens") is None else sum(usage.get(key) or 0 for key in INPUT_COUNTS)
            )
            usage = {**usage, "prompt_tokens": prompt_tokens, "completion_tokens": usage.get("output_tokens")}
        if raw.get("id") in self._calls:  # one call spans several lines
            thread.extend(self._calls[raw["id"]], message, value.get("timestamp"), usage)
            return
        thread.take(message, value.get("timestamp"), usage)
        if raw.get("id") and thread.calls:
            self._calls[raw["id"]] = thread.calls[-1]

    def finish(self) -> None:
        for key, thread in self._threads.items():
            thread.add_stand_in("claude subagent" if key else "claude")


def _rewind(thread: Transcript, history: list[Message], length: int) -> None:
    """Goes back to an earlier line, as after an edited prompt. Results of parallel calls hang off any of them."""
    while length < len(history) and history[length]["role"] == "tool":
        length += 1
    if history is not thread.history or length < len(history):
        thread.history = history[:length]
