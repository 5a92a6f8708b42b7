"""TokenPilot's prefix stabilisation: volatile values leave the text that comes first."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from prefixbench.core.messages import Json, Message, map_text, split_system, with_text
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host, Strategy

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?(?:Z| ?UTC|[+-]\d\d:?\d\d)?"
_OWNERS = "request|session|thread|conversation|trace|run|job|task|agent|message|user|chat"
# Each pattern's only group is the value.
_PATTERNS = {
    "WORKDIR": r"\b(?:work(?:ing|space) (?:directory|dir|folder)|workdir|cwd)\b(?: is)?[:=>]? ?([/~][^\s|;,<]*[\w/])",
    "TIME": (
        r"\b(?:current (?:date(?: and time)?|time)|today's date|timestamp|(?:seen|generated|created|updated)[ _]at)"
        r"(?: is:?|:|=) ?((?=[^\n|;<.]{0,60}\d)[^\n|;<.]{1,60}(?:\.\d[^\s|;<]*)?)"
    ),
    "ID": rf"\b(?:(?:{_OWNERS})[ _-]?id|cch)\"?[:=] ?\"?([\w:-]{{1,128}})",
    "DATE": rf"\b(\d{{4}}-\d\d-\d\d[T ]{_CLOCK})",
    "UUID": r"\b([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\b",
    "NUMBER": r"\b(\d{10,})\b",
}
_VOLATILE = re.compile("|".join(_PATTERNS.values()), re.IGNORECASE)
_LEADING_STAMP = re.compile(r"\A\[(?=[^\]\n]{0,80}\d:\d\d)[^\]\n]{6,80}\] ?")
Place = Literal["system_end", "first_user", "tail", "log"]


@lru_cache(maxsize=1024)
def _masked(text: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The text with a mark for each value, and the kind and value of each mark."""
    found: list[tuple[str, str]] = []

    def mask(match: re.Match[str]) -> str:
        group = match.lastindex or 0
        found.append((list(_PATTERNS)[group - 1], match[group]))
        return match[0][: match.start(group) - match.start()] + "\0"

    return _VOLATILE.sub(mask, text.replace("\0", "")), tuple(found)


def placeholders(system: list[Message]) -> tuple[list[Message], dict[str, str]]:
    """The system messages with a placeholder for each volatile value, and what each stands for."""
    values: dict[str, str] = {}
    counts: Counter[str] = Counter()

    def stabilised(text: str) -> str:
        masked, found = _masked(text)
        pieces = masked.split("\0")
        for index, (kind, value) in enumerate(found):
            counts[kind] += 1
            name = f"<{kind}{counts[kind] if counts[kind] > 1 else ''}>"
            values[name] = value
            pieces[index] += name
        text = "".join(pieces)
        workdir = values.get("<WORKDIR>", "")
        if workdir.count("/") > 1:
            text = re.sub(rf"{re.escape(workdir)}(?![\w-])", "<WORKDIR>", text)
        return text

    return [map_text(message, stabilised) for message in system], values


def values_block(values: dict[str, str]) -> str:
    return "\n".join(f"{name} = {value}" for name, value in values.items())


def sorted_tools(tools: list[Json]) -> list[Json]:
    ordered = sorted(tools, key=lambda tool: (tool.get("type", ""), tool.get("function", {}).get("name", "")))
    return list(json.loads(json.dumps(ordered, sort_keys=True)))


@dataclass
class Stabilize(Strategy):
    """Placeholders for clocks, ids and the working directory, and a fixed order for tools."""

    values_at: Place = "system_end"
    _logged: list[tuple[Message, dict[str, str]]] = field(default_factory=list, init=False)
    _tools: tuple[list[Json], list[Json]] = field(default=([], []), init=False)

    async def prepare(self, request: Request, host: Host) -> Request:
        system, history = split_system(request.messages)
        system, values = placeholders(system)
        history = [_without_stamp(message) if message["role"] == "user" else message for message in history]
        if self.values_at == "log" and history:
            history = self._log(history, values)
        elif values:
            block = values_block(values)
            first_user = next((i for i, message in enumerate(history) if message["role"] == "user"), None)
            if self.values_at == "tail" and history:
                history[-1] = with_text(history[-1], after=f"\n\n{block}")
            elif self.values_at == "first_user" and first_user is not None:
                history[first_user] = with_text(history[first_user], before=f"{block}\n\n")
            else:
                system[-1] = with_text(system[-1], after=f"\n\n{block}")
        if list(request.tools) != self._tools[0]:
            self._tools = list(request.tools), sorted_tools(list(request.tools))
        return replace(request, messages=[*system, *history], tools=self._tools[1])

    def _log(self, history: list[Message], values: dict[str, str]) -> list[Message]:
        """A changed value is added to the newest message and stays there, so nothing sent is ever rewritten."""
        logged = []
        for (earlier, block), message in zip(self._logged, history[:-1], strict=False):
            if earlier != message:
                break
            logged.append((earlier, block))
        logged += [(message, {}) for message in history[len(logged) : -1]]
        told = {name: value for _, block in logged for name, value in block.items()}
        logged.append((history[-1], {name: value for name, value in values.items() if told.get(name) != value}))
        self._logged = logged
        return [with_text(m, after=f"\n\n{values_block(block)}") if block else m for m, block in logged]


@dataclass
class LogValues(Stabilize):
    """Stabilizes, and adds each changed value to the newest message, where it stays."""

    values_at: Place = "log"


def _without_stamp(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str):
        return message
    stamp = _LEADING_STAMP.match(content)
    if stamp and stamp.end() < len(content):
        return {**message, "content": content[stamp.end() :]}
    return message
