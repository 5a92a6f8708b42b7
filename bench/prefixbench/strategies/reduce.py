"""TokenPilot's observation reduction: a tool output is shortened once, when it arrives."""

from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import PositiveInt

from prefixbench.core.archive import RECOVERY, RECOVERY_TOOL
from prefixbench.core.messages import FunctionCall, path_of, text_of
from prefixbench.core.requests import Request
from prefixbench.strategies.base import Host, Strategy
from prefixbench.strategies.reducers import head_and_tail, reduced

PRESETS_CHARS = {"conservative": (4000, 1800), "normal": (2200, 1200), "aggressive": (1400, 900)}
LEAST_REPEAT_CHARS = 500
LONG_OUTPUT_CHARS = 50_000


@dataclass
class Reduce(Strategy):
    """Long tool outputs are cut to what matters for their kind. The originals go to the archive."""

    preset: Literal["conservative", "normal", "aggressive"] = "normal"
    trigger_chars: PositiveInt | None = None  # these two overrule the preset
    target_chars: PositiveInt | None = None
    recovery: bool = True
    _done: dict[tuple[str, str, bool], str] = field(default_factory=dict, init=False)

    async def prepare(self, request: Request, host: Host) -> Request:
        calls: dict[str, FunctionCall] = {}
        shown_whole: dict[tuple[str, str, str], bool] = {}
        messages = list(request.messages)
        for index, message in enumerate(messages):
            for call in message.get("tool_calls") or ():
                calls[call["id"]] = call["function"]
            if message["role"] != "tool":
                continue
            text = text_of(message)
            if len(text) < min(LEAST_REPEAT_CHARS, self._limits[0]):
                continue
            function = calls.get(message.get("tool_call_id", ""), FunctionCall(name="", arguments=""))
            read = function["name"], function["arguments"], text
            # Asking again for what was shortened means that the model needs all of it.
            if function["name"] == RECOVERY or shown_whole.get(read) is False:
                shown_whole[read] = True
                continue
            work = function["arguments"], text, read in shown_whole
            if work not in self._done:
                self._done[work] = self._shorten(text, path_of(function), read in shown_whole, host)
            shown_whole[read] = self._done[work] == text
            if not shown_whole[read]:
                messages[index] = {**message, "content": self._done[work]}
        # The tool is there from the first request, since adding it later would change the prefix.
        tools = [*request.tools, RECOVERY_TOOL] if self.recovery and request.tools else request.tools
        return replace(request, messages=messages, tools=tools)

    @property
    def _limits(self) -> tuple[int, int]:
        trigger_chars, target_chars = PRESETS_CHARS[self.preset]
        return self.trigger_chars or trigger_chars, self.target_chars or target_chars

    def _shorten(self, text: str, path: str, repeated: bool, host: Host) -> str:
        trigger_chars, target_chars = self._limits
        if repeated:
            short = f"[The same as an earlier result.]\n{head_and_tail(text, 400, 240)}"
        elif len(text) > trigger_chars:
            short = reduced(text, target_chars, path)
        else:
            return text
        if len(short) > LONG_OUTPUT_CHARS:
            short = head_and_tail(short, 600, 400)
        hint = f"\n[Shortened from {len(text)} characters.]"
        if self.recovery and len(short) < len(text):
            hint = f'{hint[:-1]} For the rest, call {RECOVERY} with key "{host.archive.put(text)}".]'
        return short + hint if len(short + hint) < len(text) else text
