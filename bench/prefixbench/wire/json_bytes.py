"""JSON bodies as agents send them. Unlike msgspec, json takes the half of a surrogate pair that a cut emoji leaves."""

import json
from typing import Any

import msgspec


def decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except ValueError:
        return json.loads(data, parse_constant=lambda _: None)


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        # The backslash form of half a pair is the JSON escape that the client sent.
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
