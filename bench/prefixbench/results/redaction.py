"""Takes keys and this machine's paths out of what is stored or shown."""

import re
from pathlib import Path
from typing import Any

from prefixbench.core.scrubbing import HIDDEN, is_secret_flag, is_secret_name, scrubbed, without_secrets

# Any field of `server.extra_body` may be a gateway's key, so its text is kept only in these.
PUBLIC_BODY_FIELDS = """model reasoning reasoning_effort reasoning_format thinking chat_template_kwargs tool_choice
response_format stop service_tier verbosity truncation keep_alive lora lora_path samplers""".split()
_ALREADY_HIDDEN = re.compile(rf"{re.escape(HIDDEN)}\d*")


def portable(value: Any) -> Any:
    """Makes a copy that holds no key and names no absolute path."""
    return _without_paths(without_keys(value))


def without_keys(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Makes a copy with *** for each key. `path` holds the names, dotted or not, under which the value stands."""
    if isinstance(value, dict):
        return {name: without_keys(item, (*path, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return _items_without_keys(value, path)
    if isinstance(value, str):
        if _ALREADY_HIDDEN.fullmatch(value):
            return value
        is_secret = any(map(is_secret_name, path)) or _is_unknown_body_field(path)
        return HIDDEN if is_secret else without_secrets(value)
    if type(value) is int and path and is_secret_name(path[-1]):  # YAML reads a key of digits as a number
        return HIDDEN
    return value


def _items_without_keys(items: list[Any] | tuple[Any, ...], path: tuple[str, ...]) -> list[Any]:
    """In a command line, hides what stands between a secret flag and the next flag."""
    kept = []
    after_secret_flag = False
    for item in items:
        if isinstance(item, str) and item.startswith("-"):
            after_secret_flag = is_secret_flag(item)
        elif after_secret_flag:
            item = HIDDEN
        kept.append(without_keys(item, path))
    return kept


def _is_unknown_body_field(path: tuple[str, ...]) -> bool:
    names = ".".join(path).split(".")
    if "extra_body" not in names[:-1]:
        return False
    return names[names.index("extra_body") + 1] not in PUBLIC_BODY_FIELDS


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if isinstance(value, str) and value.startswith("/") and "\n" not in value:
        return f"…/{Path(value).name}"
    return scrubbed(value) if isinstance(value, str) else value
