"""Claude Code's `attachment` lines: reminders, files and hook output that it adds to the prompt.

A session holds their data but not the sentences around it, so the text here is close in size, and not exact.
"""

from collections.abc import Iterator
from typing import Any

from prefixbench.core.messages import Json
from prefixbench.wire.requests.parts import parts_of, text_part

ONLY_FOR_THE_USER = {
    "already_read_file",
    "command_permissions",
    "dynamic_skill",
    "hook_cancelled",
    "hook_error_during_execution",
    "hook_non_blocking_error",
    "hook_permission_decision",
    "hook_system_message",
    "structured_output",
}
HOOKS_THAT_SPEAK = ("SessionStart", "UserPromptSubmit")
NOT_SHOWN = {"type", "toolUseID", "hookName", "hookEvent", "displayPath", "timestamp", "addedNames", "names"}


def attachment_blocks(attachment: Json) -> list[Json]:
    """Gives the content blocks that the model sees, which may be none."""
    kind = attachment["type"]
    if kind in ONLY_FOR_THE_USER:
        return []
    if kind == "queued_command":
        return parts_of(attachment["prompt"])
    if kind == "hook_success":
        texts = list(_texts(attachment.get("content"))) if attachment.get("hookEvent") in HOOKS_THAT_SPEAK else []
        return _reminder(texts) if texts else []
    content = attachment.get("content")
    if isinstance(content, dict) and "base64" in (file := content.get("file") or {}):
        source = {"media_type": file.get("type"), "data": file["base64"]}
        return [{"type": content["type"], "source": source}]
    return _reminder(list(_texts(attachment)) or [kind])


def _reminder(texts: list[str]) -> list[Json]:
    return [text_part("\n".join(["<system-reminder>", *texts, "</system-reminder>"]))]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in NOT_SHOWN])
