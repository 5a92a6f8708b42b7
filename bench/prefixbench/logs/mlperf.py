"""One message on each line: MLPerf's agentic data set, or a plain saved chat."""

from prefixbench.core.messages import Json, Message
from prefixbench.logs.base import Format, Log, clean_message, clean_tools
from prefixbench.logs.transcript import Transcript


class MessageLines(Format):
    def __init__(self, log: Log, name: str) -> None:
        super().__init__(log, name)
        self._rows: dict[str, list[tuple[float, list[Message], float | None]]] = {}
        self._tools: dict[str, tuple[Json, ...]] = {}

    @staticmethod
    def claims(value: Json) -> bool:
        return isinstance(value.get("role"), str)

    def read(self, value: Json) -> None:
        results = value.get("tool_results")
        raw = [{"role": "tool", **result} for result in results] if results else [value]
        if value.get("system"):
            raw.insert(0, {"role": "system", "content": value["system"]})
        conversation, delay = str(value.get("conversation_id", self.name)), value.get("delay_seconds")
        row = float(value.get("turn") or 0), list(map(clean_message, raw)), delay and float(delay)
        if value.get("tools"):
            self._tools[conversation] = clean_tools(value["tools"])
        self._rows.setdefault(conversation, []).append(row)

    def finish(self) -> None:
        for name, rows in self._rows.items():
            transcript = Transcript(self.log, name, self._tools.get(name, ()))
            for _, messages, delay_s in sorted(rows, key=lambda row: row[0]):
                if delay_s is not None:
                    transcript.pause_s = (transcript.pause_s or 0) + delay_s
                for message in messages:
                    transcript.take(message)
