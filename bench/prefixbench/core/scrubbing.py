"""Finds keys and this machine's paths in text. It needs only the standard library, as the server guard uses it."""

import os
import re

_PATH = re.compile(r"(?<![\w.…/])(?:file://)?(/[\w.+@~-]+)(?:/[\w.+@~-]+)*/([\w.+@~-]+)")

HIDDEN = "***"
# How the name of a field, variable or flag that holds a key ends. Servers accept --api-k and --hf-tok too.
_SECRET_NAME = re.compile(
    r"(keys?|token|secrets?|pass(word|wd|phrase)?|pwd|credentials?|auth|authorization|bearer|cookies?|headers?"
    r"|signature|(access|secret)_key_id|api_ke?|hf_to?k?e?|\bhft)$"
)
_HARMLESS_NAME = re.compile(r"(\b|_)((per|first|[be]os|pad|unk|eo[gmt]|sep|mask|stop)_token|cache_key|bypass)$")
_VALUE = (
    r"""(?:"(?:[^"\\]|\\.)*"|'[^']*'|\[[^\[\]]*\]|\{[^{}]*\}"""  # in quotes or brackets
    r"|(?:Bearer |Basic )?\S+?(?=,\w+=|[,)}]{0,9}(?:\s|$)))"  # or bare, up to the next option or space
)
# A name and what joins it to its value: --name value, name=value, "name": value, or a header.
_NAME = re.compile(
    r"""(?<![\w.-])(?:(-[\w.-]+)[ \t]+(?!-)|([\w.-]+)(?:=|\\?["']: ?)|((?i:authorization|[\w-]*api[-_]?key)): ?)"""
)
_NAMED_VALUE = re.compile(_VALUE)
_URL_USER = re.compile(r"(?<=://)[^\s/]+@")
_URL_QUERY = re.compile(r"""(://[^\s?]{1,2000}\?)[^\s"'`)]+""")
_KEY_SHAPE = re.compile(r"\b(?:Bearer [\w.~+/=-]{4,}|sk-[\w-]{8,}|(?:hf|gh[pos])_[A-Za-z0-9]{20,}|eyJ[\w-]+\.[\w.-]+)")


def is_secret_name(name: str) -> bool:
    """Tells whether a field, variable or flag of this name holds a key."""
    name = name.lstrip("-").lower().replace("-", "_")
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def is_secret_flag(argument: str) -> bool:
    """Tells whether the next argument of a command line is a key."""
    return bool(re.fullmatch(r"-[\w.-]+", argument)) and is_secret_name(argument)


def without_secrets(text: str) -> str:
    """Hides a URL's user and query, the value after a secret name, and whatever has the shape of a key."""
    text = _URL_USER.sub(f"{HIDDEN}@", text)
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", text)
    kept, position = [], 0
    for name in _NAME.finditer(text):
        if name.start() < position or not is_secret_name(name[1] or name[2] or name[3]):
            continue
        value = _NAMED_VALUE.match(text, name.end())
        if value and value[0] != '"value"':  # a chat template shows a tool call's arguments as {"key": "value"}
            kept += [text[position : name.end()], HIDDEN]
            position = value.end()
    return _KEY_SHAPE.sub(HIDDEN, "".join(kept) + text[position:])


def scrubbed(text: str) -> str:
    """Cuts this machine's absolute paths to their last part, and hides keys. Routes such as /v1/models stay."""
    text = without_secrets(text)
    return _PATH.sub(lambda found: f"…/{found[2]}" if os.path.isdir(found[1]) else found[0], text)  # noqa: PTH112
