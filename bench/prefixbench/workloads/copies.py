"""Makes more conversations than a log has. A copy shares the system prompt and tools with others, and nothing else."""

import re
from collections.abc import Sequence
from dataclasses import replace

from prefixbench.core.conversations import Conversation, Turn
from prefixbench.core.messages import Message, with_text
from prefixbench.core.requests import Call

_JSON_OBJECT = re.compile(r'\{(?=\s*")')


def filled(conversations: Sequence[Conversation], count: int) -> list[Conversation]:
    """Adds copies of each conversation in turn, until there are `count`."""
    originals = len(conversations)
    copies = [_Copier(number).conversation(conversations[number % originals]) for number in range(originals, count)]
    return [*conversations, *copies]


class _Copier:
    """Marks the start of each user message and tool result, so that copies differ even once history is dropped."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._marked: dict[int, Message] = {}  # a log's requests share their messages, and a copy's do too

    def conversation(self, original: Conversation) -> Conversation:
        return replace(original, id=f"{original.id} copy {self._number}", turns=tuple(map(self._turn, original.turns)))

    def _turn(self, turn: Turn) -> Turn:
        return replace(
            turn,
            inputs=tuple(map(self._message, turn.inputs)),
            recorded=turn.recorded and self._call(turn.recorded),
            calls_before=tuple(map(self._call, turn.calls_before)),
            calls_after=tuple(map(self._call, turn.calls_after)),
        )

    def _call(self, call: Call) -> Call:
        request = replace(call.request, messages=list(map(self._message, call.request.messages)))
        return replace(call, request=request, body=None)

    def _message(self, message: Message) -> Message:
        if message["role"] not in ("user", "tool"):
            return message
        if id(message) not in self._marked:
            self._marked[id(message)] = self._with_mark(message)
        return self._marked[id(message)]

    def _with_mark(self, message: Message) -> Message:
        content = message.get("content")
        if isinstance(content, str) and _JSON_OBJECT.match(content):  # it stays JSON, which strategies may rely on
            return {**message, "content": f'{{"copy": {self._number}, {content[1:]}'}
        return with_text(message, before=f"[{self._number}] ")
