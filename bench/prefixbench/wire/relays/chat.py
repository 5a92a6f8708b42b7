"""Relays replies of the Chat Completions API."""

from prefixbench.core.messages import REASONING_KEYS, Json
from prefixbench.wire.relays.base import Relay


class ChatRelay(Relay):
    def begin_round(self, is_last: bool) -> None:
        super().begin_round(is_last)
        self._places: dict[object, int | None] = {}  # each call's index for the client; None if it is hidden
        self._unnamed: dict[object, Json] = {}  # calls whose name may not be whole yet
        if self.round == 1:
            self._reply_id: str | None = None
            self._said: dict[str, str] = {}

    def edit_event(self, event: Json) -> bool:
        if "id" in event:
            self._reply_id = event["id"] = self._reply_id or event["id"]
        self.edit_openai_usage(event.get("usage"), "prompt_tokens", "completion_tokens")
        if event.get("error") or not self.hidden_tools:
            return True
        for choice in event.get("choices") or ():
            delta = choice["delta"] = choice.get("delta") or {}
            if self.round > 1:
                delta.pop("role", None)
            if calls := self._shown_pieces(delta.pop("tool_calls", None) or [], bool(choice.get("finish_reason"))):
                delta["tool_calls"] = calls
            self._edit_finish(choice)
        if self.goes_on:
            event.pop("usage", None)
            return any(any(choice["delta"].values()) for choice in event.get("choices") or ())
        return True

    def _shown_pieces(self, pieces: list[Json], is_finished: bool) -> list[Json]:
        shown = []
        for piece in pieces:
            index = piece.get("index", len(self._places))
            if index not in self._places:
                piece = self._joined(index, piece)
                function = piece["function"]
                may_be_hidden = any(name.startswith(function["name"]) for name in self.hidden_tools)
                if may_be_hidden and not function.get("arguments"):
                    self._unnamed[index] = piece
                    continue
            shown += self._placed(index, piece)
        while is_finished and self._unnamed:
            shown += self._placed(*self._unnamed.popitem())
        return shown

    def _joined(self, index: object, piece: Json) -> Json:
        earlier = self._unnamed.pop(index, {"function": {"name": ""}})
        function = piece.get("function") or {}
        name = earlier["function"]["name"] + (function.get("name") or "")
        return {**piece, **earlier, "function": {**function, "name": name}}

    def _placed(self, index: object, piece: Json) -> list[Json]:
        if index not in self._places:
            self._places[index] = None if self.hides_call(piece["function"]["name"]) else self.shown_calls - 1
        return [] if self._places[index] is None else [{**piece, "index": self._places[index]}]

    def _edit_finish(self, choice: Json) -> None:
        if self.goes_on:
            choice["finish_reason"] = None
        elif choice.get("finish_reason") == "tool_calls" and not self.shown_calls:
            choice["finish_reason"] = "stop"

    def edit_whole(self, answer: Json) -> None:
        self.edit_openai_usage(answer.get("usage"), "prompt_tokens", "completion_tokens")
        choice = answer["choices"][0]
        message = choice["message"]
        calls = message.pop("tool_calls", None) or ()
        if shown := [call for call in calls if not self.hides_call(call.get("function", {}).get("name"))]:
            message["tool_calls"] = shown
        for key in ("content", *REASONING_KEYS):
            if isinstance(message.get(key), str):
                self._said[key] = self._said.get(key, "") + message[key]
        message.update(self._said)
        self._edit_finish(choice)
