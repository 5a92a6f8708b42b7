"""Relays replies of OpenAI's Responses API."""

from prefixbench.core.messages import Json
from prefixbench.wire.relays.base import Relay
from prefixbench.wire.responses_reader import CLOSING_EVENTS


class ResponsesRelay(Relay):
    def begin_round(self, is_last: bool) -> None:
        super().begin_round(is_last)
        self._hidden_ids: set[object] = set()
        self._hidden_places: set[int] = set()
        if self.round == 1:
            self._earlier_items: list[Json] = []
            self._events = 0

    def edit_event(self, event: Json) -> bool:
        is_shown = self._edit(event)
        if is_shown and self.hidden_tools and "sequence_number" in event:
            event["sequence_number"] = self._events
            self._events += 1
        return is_shown

    def _edit(self, event: Json) -> bool:
        if event["type"] in CLOSING_EVENTS:
            self.edit_whole(event["response"])
            return event["type"] == "response.failed" or not self.goes_on
        if "response" in event:
            self._restore_echo(event["response"])
            return self.round == 1
        place = event.get("output_index")
        if "item" in event and self._hides(event["item"]):
            if place is not None:
                self._hidden_places.add(place)
            return False
        if place in self._hidden_places or event.get("item_id") in self._hidden_ids:
            return False
        if place is not None:
            hidden_before = sum(hidden < place for hidden in self._hidden_places)
            event["output_index"] = len(self._earlier_items) + place - hidden_before
        return True

    def edit_whole(self, answer: Json) -> None:
        self._restore_echo(answer)
        self.edit_openai_usage(answer.get("usage"), "input_tokens", "output_tokens")
        self._earlier_items += [item for item in answer.get("output") or () if not self._hides(item)]
        answer["output"] = self._earlier_items

    def _hides(self, item: Json) -> bool:
        if not item.get("call_id") or not self.hides_call(item.get("name")):
            return False
        self._hidden_ids |= {item.get("id"), item["call_id"]} - {None}
        return True

    def _restore_echo(self, response: Json) -> None:
        """A response repeats these fields of its request."""
        if response.get("tools"):
            response["tools"] = self.body.get("tools") or []
        if response.get("instructions"):
            response["instructions"] = self.body.get("instructions")
