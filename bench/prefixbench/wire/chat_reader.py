"""Reads replies of the Chat Completions API."""

from prefixbench.core.messages import Json
from prefixbench.wire.reader import Reader, as_text
from prefixbench.wire.usage import quantity, read_usage


class ChatReader(Reader):
    event_name = "chat chunk"

    def read_event(self, event: Json) -> bool:
        has_token = False
        for choice in event.pop("choices", None) or ():
            if choice.get("index"):  # only the first of several choices is kept
                continue
            if choice.get("finish_reason"):
                self.reply.finish_reason = as_text(choice["finish_reason"])
            if self._read_message(choice.get("delta") or {}) or _held_token(event, choice):
                has_token = True
        self._read_other_fields(event)
        if self.reply.finish_reason and self.reply.prompt_tokens is not None:
            self.ended = True  # some servers send no [DONE]
        return has_token

    def read_whole(self, answer: Json) -> None:
        choice = answer.pop("choices")[0]
        self.reply.finish_reason = as_text(choice.get("finish_reason")) or None
        self._read_other_fields(answer)
        self._read_message(choice["message"])

    def _read_other_fields(self, answer: Json) -> None:
        reply = self.reply
        if usage := answer.pop("usage", None):
            reply.prompt_tokens, reply.cached_tokens, reply.output_tokens = read_usage(usage, self.bad_counts.append)
        reply.extras.update(answer)

    def _read_message(self, message: Json) -> bool:
        """Takes in a message or a piece of one, and tells whether it held anything."""
        content = message.get("content") or message.get("refusal")
        reasoning = as_text(message.get("reasoning_content") or message.get("reasoning"))
        if isinstance(content, list):  # Mistral's API sends reasoning as parts of the content
            reasoning += "".join(as_text(part["thinking"]) for part in content if _is_thinking(part))
            content = [part for part in content if not _is_thinking(part)]
        text = as_text(content)
        if message.get("refusal"):
            self.reply.message["refusal"] = True
        if text:
            self.content.append(text)
        if reasoning:
            self.reasoning.append(reasoning)
        calls = message.get("tool_calls") or ()
        if message.get("function_call"):  # the older spelling of a single call
            calls = [{"index": 0, "function": message["function_call"]}]
        for call in calls:
            function = call.get("function") or {}
            index = call.get("index", len(self.calls))
            self.add_to_call(index, call.get("id"), function.get("name"), function.get("arguments"))
        return bool(text or reasoning or calls)


def _is_thinking(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _held_token(chunk: Json, choice: Json) -> bool:
    """A tool parser holds the text back, but vLLM's ids, SGLang's logprobs or llama.cpp's count show a token."""
    counted = not choice.get("finish_reason") and quantity((chunk.get("timings") or {}).get("predicted_n"))
    return bool(counted or choice.get("token_ids") or (choice.get("logprobs") or {}).get("content"))
