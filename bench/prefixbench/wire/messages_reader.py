"""Reads replies of Anthropic's Messages API."""

from prefixbench.core.messages import Json
from prefixbench.core.requests import Reply
from prefixbench.wire.reader import Reader, as_text
from prefixbench.wire.usage import read_messages_usage

FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


class MessagesReader(Reader):
    event_name = "Messages event"

    def __init__(self) -> None:
        super().__init__()
        self._usage: Json = {}

    def read_event(self, event: Json) -> bool:
        kind = event["type"]
        if kind == "message_start":
            self._read_head(event["message"])
            self._usage.pop("output_tokens", None)  # a placeholder until message_delta
        elif kind == "content_block_start":
            return self._read_block(event.get("index"), event["content_block"])
        elif kind == "content_block_delta":
            return self._read_block(event.get("index"), event["delta"])
        elif kind == "message_delta":
            self._read_head({**event["delta"], "usage": event.get("usage")})
        elif kind == "message_stop":
            self.ended = True
        return False

    def read_whole(self, answer: Json) -> None:
        self._read_head(answer)
        for index, block in enumerate(answer["content"]):
            self._read_block(index, block)

    def _read_head(self, message: Json) -> None:
        """Takes in all but the content. A later count replaces an earlier one of the same name."""
        self._usage |= {name: count for name, count in (message.get("usage") or {}).items() if count is not None}
        self.reply.extras.update({key: message[key] for key in ("id", "model") if key in message})
        if reason := as_text(message.get("stop_reason")):
            self.reply.finish_reason = FINISH_REASONS.get(reason, reason)

    def _read_block(self, index: object, block: Json) -> bool:
        """Takes in a content block or a piece of one, and tells whether it held anything."""
        kind = block.get("type")
        if kind in ("text", "text_delta"):
            self.content.append(as_text(block.get("text")))
            return bool(self.content[-1])
        if kind in ("thinking", "thinking_delta"):
            self.reasoning.append(as_text(block.get("thinking")))
            return bool(self.reasoning[-1])
        if kind == "tool_use":
            # In a stream the input starts as {}, and its text follows.
            self.add_to_call(index, block.get("id"), block.get("name"), block.get("input") or None)
            return True
        if kind == "input_json_delta" and index in self.calls:
            self.add_to_call(index, None, None, block.get("partial_json"))
            return bool(block.get("partial_json"))
        return False

    def finish(self) -> Reply:
        reply = self.reply
        counts = read_messages_usage(self._usage, self.bad_counts.append)
        reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = counts
        for call in self.calls.values():
            call["function"]["arguments"] = call["function"]["arguments"] or "{}"
        return super().finish()
