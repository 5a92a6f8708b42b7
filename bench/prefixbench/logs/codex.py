"""Codex's rollout files."""

from typing import Any

from prefixbench.chat import Json, Message, split_system, tool_result, user
from prefixbench.logs.base import Format, Log, Transcript, as_text, function_call, with_usage


class Codex(Format):
    def __init__(self, log: Log, name: str) -> None:
        super().__init__(log, name)
        self._transcript = Transcript(log, name)
        self._total: object = None
        self._early_usage: Json | None = None  # of a call whose items are still to come

    @staticmethod
    def claims(value: Json) -> bool:
        return value.get("type") in ("session_meta", "response_item") and isinstance(value.get("payload"), dict)

    def read(self, value: Json) -> None:
        kind, payload, transcript = value["type"], value["payload"], self._transcript
        if kind == "session_meta" and not transcript.history:
            if text := (payload.get("base_instructions") or {}).get("text") or payload.get("instructions"):
                transcript.add({"role": "system", "content": as_text(text)})
        elif kind == "response_item" and (message := self._message(payload)):
            transcript.take(message, value.get("timestamp"), self._early_usage)
            self._early_usage = None if message["role"] == "assistant" else self._early_usage
        elif kind == "compacted":
            items = payload.get("replacement_history")
            kept = filter(None, map(self._message, items)) if items else [user(as_text(payload.get("message", "")))]
            transcript.history = [*(m for m in split_system(transcript.history)[0] if m["role"] == "system"), *kept]
        elif kind == "event_msg" and payload.get("type") == "token_count" and payload.get("info"):
            self._count(payload["info"])

    def _count(self, info: Json) -> None:
        if info["total_token_usage"] == self._total:  # some versions repeat each record
            return
        self._total, last, calls = info["total_token_usage"], info["last_token_usage"], self._transcript.calls
        names = {
            "prompt_tokens": "input_tokens",
            "cached_tokens": "cached_input_tokens",
            "completion_tokens": "output_tokens",
        }
        usage = {ours: last.get(theirs) for ours, theirs in names.items()}
        if calls and calls[-1].reply.prompt_tokens is None:
            with_usage(calls[-1].reply, usage)
        elif not calls:
            self._early_usage = usage

    def _text(self, content: Any) -> str:
        if not isinstance(content, list):
            return as_text(content or "")
        self.log.counts["An image is replaced by a word"] += sum("image_url" in part for part in content)
        return "\n".join("[image]" if "image_url" in part else as_text(part.get("text", part)) for part in content)

    def _message(self, item: Json) -> Message | None:
        kind = item["type"]
        if kind == "message":
            role = item["role"] if item["role"] in ("assistant", "user") or not self._transcript.history else "user"
            return {"role": "system" if role == "developer" else role, "content": self._text(item["content"])}
        if kind == "reasoning":  # what is not encrypted
            return {
                "role": "assistant",
                "content": "",
                "reasoning_content": self._text(item.get("content") or item.get("summary")),
            }
        if kind.endswith("_output"):
            return tool_result(str(item["call_id"]), self._text(item.get("output", item.get("tools"))))
        if kind.endswith("_call") and item.get("call_id"):
            # A custom tool takes free text, but servers want arguments in JSON.
            arguments = {"input": item["input"]} if "input" in item else item.get("arguments", item.get("action"))
            call = function_call(item["call_id"], item.get("name") or kind.removesuffix("_call"), arguments)
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        if kind != "ghost_snapshot":
            self.log.left_out.parts += 1
            self.log.counts[f"An item of the type {kind[:40]} has no chat form, and is left out"] += 1
        return None

    def finish(self) -> None:
        self._transcript.add_stand_in("codex")
