"""Relays replies of Anthropic's Messages API."""

from prefixbench.core.messages import Json
from prefixbench.wire.relays.base import Relay


class MessagesRelay(Relay):
    def begin_round(self, is_last: bool) -> None:
        super().begin_round(is_last)
        self._places: dict[object, int | None] = {}  # each block's index for the client; None if it is hidden
        self._cache_counts: dict[str, int] = {}
        if self.round == 1:
            self._blocks: list[Json] = []  # those shown so far

    def edit_event(self, event: Json) -> bool:
        kind = event["type"]
        if kind == "message_start":
            self._edit_usage(event["message"].get("usage") or {})
            return self.round == 1
        if kind == "message_delta":
            self._edit_usage(event.get("usage") or {})
            self._edit_stop(event["delta"])
        if kind in ("message_delta", "message_stop"):
            return not self.goes_on
        if not self.hidden_tools:
            return True
        if kind == "content_block_start":
            self._places[event["index"]] = len(self._blocks) - 1 if self._shows(event["content_block"]) else None
        if event.get("index") in self._places:
            event["index"] = self._places[event["index"]]
            return event["index"] is not None
        return True

    def edit_whole(self, answer: Json) -> None:
        for block in answer["content"]:
            self._shows(block)
        answer["content"] = self._blocks
        self._edit_usage(answer.get("usage") or {})
        self._edit_stop(answer)

    def _shows(self, block: Json) -> bool:
        if block["type"] == "tool_use" and self.hides_call(block["name"]):
            return False
        self._blocks.append(block)
        return True

    def _edit_stop(self, holder: Json) -> None:
        if holder.get("stop_reason") == "tool_use" and self.hidden_calls and not self.shown_calls:
            holder["stop_reason"] = "end_turn"

    def _edit_usage(self, usage: Json) -> None:
        """The prompt's size is the sum of three counts, which two events may give between them."""
        if isinstance(usage.get("output_tokens"), int):
            usage["output_tokens"] = self.output_tokens(usage["output_tokens"])
        for name in ("cache_read_input_tokens", "cache_creation_input_tokens"):
            if isinstance(usage.get(name), int):
                self._cache_counts[name] = usage[name]
        if not isinstance(usage.get("input_tokens"), int):
            return
        left = self.prompt_tokens(usage["input_tokens"] + sum(self._cache_counts.values()))
        for name, count in self._cache_counts.items():
            usage[name] = min(count, left)
            left -= usage[name]
        usage["input_tokens"] = left
