"""Originals that have left the prompt, and the tool that brings them back."""

import hashlib

from prefixbench.core.messages import Json, function_tool

RECOVERY = "recover_original"
RECOVERY_TOOL = function_tool(
    RECOVERY,
    "Return the full text of a shortened result.",
    {"key": {"type": "string"}, "start_line": {"type": "integer"}, "end_line": {"type": "integer"}},
    ["key"],
)


class Archive(dict[str, str]):
    """Keyed by content, so that the same text always gives the same prompt."""

    def put(self, text: str) -> str:
        key = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
        self[key] = text
        return key

    def recover(self, arguments: Json) -> str:
        """The result of a call of the recovery tool. Lines count from 1, and both ends are included."""
        text = self.get(str(arguments.get("key")))
        if text is None:
            return "Error: nothing is archived under that key."
        start, end = arguments.get("start_line") or 1, arguments.get("end_line")
        if not isinstance(start, int) or not isinstance(end, int | None):
            return "Error: start_line and end_line must be integers."
        return "".join(text.splitlines(keepends=True)[max(0, start - 1) : end])
