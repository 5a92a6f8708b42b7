"""The conversations on which a chat template is tried. They are the same for every template."""

from dataclasses import replace
from enum import Enum, auto
from functools import cache

from prefixbench.checker.result import Name
from prefixbench.core.messages import Message
from prefixbench.core.requests import Request
from prefixbench.servers.probes import Probes

LOOP_SHARE = 0.4  # the size of a long tool result, as a share of the opening


class Form(Enum):
    """The forms of conversation to try, until a template takes one."""

    USUAL = auto()
    CHAT_WITHOUT_TOOLS = auto()
    NO_SYSTEM = auto()  # and no tools in plain chat


@cache
def conversations(opening_tokens: int, form: Form) -> dict[Name, list[Request]]:
    """Gives the requests of each case, in the order in which an agent sends them."""
    probes = Probes(seed=1, has_system=form is not Form.NO_SYSTEM)
    opening = probes.opening(opening_tokens)
    bare = Request(opening.messages)  # some templates keep old turns as they were only where there are tools
    chat = opening if form is Form.USUAL else bare
    second_turn = probes.next_turn(chat)

    def loop(with_reasoning: bool) -> list[Request]:
        first = probes.tool_step(opening, int(LOOP_SHARE * opening_tokens), with_reasoning)
        second = probes.tool_step(first, with_reasoning=with_reasoning)
        return [opening, *map(_with_thinking, (first, second, probes.next_turn(second, probes.answer(with_reasoning))))]

    reasoned, unreasoned = loop(with_reasoning=True), loop(with_reasoning=False)
    return {
        Name.GROWING_CONVERSATION: [chat, second_turn, probes.next_turn(second_turn)],
        Name.CHAT_WITHOUT_TOOLS: [bare, probes.next_turn(bare)],
        Name.OWN_REPLY: [chat, second_turn],
        Name.TOOL_LOOP: reasoned[:3],
        Name.TURN_AFTER_REASONING: reasoned,
        Name.TOOL_LOOP_WITHOUT_REASONING: unreasoned[:3],
        Name.TURN_AFTER_TOOLS: unreasoned,
        Name.LATE_SYSTEM_MESSAGE: [chat, probes.late_system(chat)],
    }


def _with_thinking(request: Request) -> Request:
    """Offers reasoning under the name `thinking` too, as transformers does."""
    messages: list[Message] = [
        {**message, "thinking": message["reasoning"]} if "reasoning" in message else message
        for message in request.messages
    ]
    return replace(request, messages=messages)


def judged_steps(name: Name, requests: list[Request]) -> range:
    """Gives the places of the requests that a case is about. Those before them only lead up to it."""
    only_last = name in (Name.TURN_AFTER_REASONING, Name.TURN_AFTER_TOOLS)
    return range(len(requests) - 1 if only_last else 1, len(requests))
