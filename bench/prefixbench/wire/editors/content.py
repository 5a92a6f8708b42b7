"""The content of a message, between the client's spelling and the chat form."""

from typing import Any

from prefixbench.core.messages import Json
from prefixbench.wire.requests.parts import content_of, parts_of, text_part

TEXT_TYPES = ("text", "input_text", "output_text")


def read_content(raw: Any) -> str | list[Json]:
    """Gives text in chat form. Images, files and unknown parts stay as they are, so that they survive any edit."""
    return content_of([_read_part(part) for part in parts_of(raw)])


def _read_part(part: Json) -> Json:
    if part["type"] in TEXT_TYPES:
        return text_part(part["text"])
    # A client moves its cache marks with each request, and they are no part of the prompt.
    return {key: value for key, value in part.items() if key != "cache_control"}


def write_content(content: Any, raw: Any, text_type: str = "text") -> str | list[Json]:
    """Spells content as `raw` was spelled. Each part keeps the other fields of the raw part that it came from."""
    if not isinstance(content, list) and not isinstance(raw, list):
        return content or ""
    parts = parts_of(content)
    unused = list(parts_of(raw)) if isinstance(raw, list) else []
    unchanged = [_take_equal(part, unused) for part in parts]
    changed_texts = [part for part in unused if part["type"] in TEXT_TYPES]
    written = []
    for part, same in zip(parts, unchanged, strict=True):
        if same:
            written.append(same)
        elif part["type"] != "text":
            written.append(part)
        else:
            fields = changed_texts.pop(0) if changed_texts else {"type": text_type}
            written.append({**fields, "text": part["text"]})
    return written or ""


def _take_equal(part: Json, raw_parts: list[Json]) -> Json | None:
    for index, raw in enumerate(raw_parts):
        if _read_part(raw) == part:
            return raw_parts.pop(index)
    return None
