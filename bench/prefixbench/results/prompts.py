"""Stores each request as a change to the one before, so that a run's prompts take the room of their distinct text."""

from collections.abc import Iterable, Iterator

from prefixbench.core.messages import Json, Message, as_message, same_json
from prefixbench.core.requests import Call, Reply, Request
from prefixbench.results.lines import Prompt, Record


def packed(request: Request, previous: Request | None) -> Json:
    """The fields of a Prompt."""
    earlier = previous.messages if previous else ()
    places = {id(message): place for place, message in enumerate(earlier)}
    items: list[Message | tuple[int, int]] = []
    following = 0  # where the next message would be, if it has been rebuilt unchanged
    for message in request.messages:
        place = places.get(id(message))
        if place is None and following < len(earlier) and earlier[following] == message:
            place = following
        if place is None:
            items.append(message)
        elif items and isinstance(last := items[-1], tuple) and last[1] == place:
            items[-1] = last[0], place + 1
        else:
            items.append((place, place + 1))
        following = (following if place is None else place) + 1
    # Dicts compare equal in any order of keys, but render differently.
    same = previous and (request.tools is previous.tools or same_json(request.tools, previous.tools))
    tools = None if same else list(request.tools)
    return {"messages": items, "tools": tools, "options": request.options, "cache": request.cache}


def calls_of(prompts: Iterable[Prompt], records: Iterable[Record]) -> Iterator[tuple[Record, Call]]:
    """The requests of one repeat of an arm that succeeded, in the order of sending."""
    succeeded = {record.number: record for record in records if record.status == "ok"}
    last: dict[str, Request] = {}
    for prompt in prompts:
        previous = last.get(prompt.conversation) or Request(())
        messages: list[Message] = []
        for item in prompt.messages:
            messages += previous.messages[item[0] : item[1]] if isinstance(item, tuple) else [as_message(item)]
        tools = previous.tools if prompt.tools is None else prompt.tools
        request = last[prompt.conversation] = Request(messages, tools, options=prompt.options, cache=prompt.cache)
        if record := succeeded.get(prompt.number):
            reply = Reply(**{name: getattr(record, name) for name in REPLY_FIELDS})
            yield record, Call(record.conversation, request, reply, record.sent_s, record.kind)


REPLY_FIELDS = ("prompt_tokens", "cached_tokens", "output_tokens", "ttft_s", "slot", "replica")
