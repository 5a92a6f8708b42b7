"""Reads replies of OpenAI's Responses API."""

from prefixbench.core.messages import Json
from prefixbench.wire.reader import Reader, as_text, error_text
from prefixbench.wire.usage import read_responses_usage

CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")
TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
REASONING_EVENTS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
CALL_ITEMS = ("function_call", "custom_tool_call")


class ResponsesReader(Reader):
    """Deltas give the timing, and the text of a stream that is cut. Whole items replace them at the end."""

    event_name = "Responses event"

    def __init__(self) -> None:
        super().__init__()
        self._items: list[Json] = []

    def read_event(self, event: Json) -> bool:
        kind = event["type"]
        if kind in TEXT_EVENTS:
            self.content.append(as_text(event["delta"]))
        elif kind in REASONING_EVENTS:
            self.reasoning.append(as_text(event["delta"]))
        elif kind == "response.output_item.added":
            return event["item"].get("type") in CALL_ITEMS  # the model has written the tool's name
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
            return True
        elif kind in CLOSING_EVENTS:
            self.ended = True
            self.read_whole({"status": kind.removeprefix("response."), "output": None, **event["response"]})
            self.reply.extras.update({key: event[key] for key in ("timings", "__verbose") if key in event})
        return bool(kind.endswith(".delta") and event.get("delta"))

    def read_whole(self, answer: Json) -> None:
        reply = self.reply
        counts = read_responses_usage(answer.get("usage") or {}, self.bad_counts.append)
        reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = counts
        reply.extras.update({key: answer[key] for key in ("id", "model", "timings") if key in answer})
        if items := answer["output"] or self._items:
            self.content, self.reasoning = [], []
            for item in items:
                self._read_item(item)
        reply.finish_reason = self._finish_reason(answer)
        if answer.get("error"):
            reply.error = f"error event: {error_text(answer)}"

    def _read_item(self, item: Json) -> None:
        kind = item.get("type")
        if kind == "message":
            self.content += [as_text(part.get("text") or part.get("refusal")) for part in item.get("content") or ()]
        elif kind == "reasoning":
            self.reasoning.append(as_text(item.get("content") or item.get("summary")))
        elif kind in CALL_ITEMS:
            # Servers show a free-text tool to the model as a function with one string argument.
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            self.add_to_call(len(self.calls), item.get("call_id") or item.get("id"), item.get("name"), arguments)

    def _finish_reason(self, answer: Json) -> str:
        status = as_text(answer.get("status")) or "completed"
        if status == "completed":
            return "tool_calls" if self.calls else "stop"
        if status == "incomplete":
            reason = as_text((answer.get("incomplete_details") or {}).get("reason"))
            return "length" if reason in ("", "max_output_tokens") else reason
        return status
