"""The two failures that reach the user as a message, with no traceback, and words for messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class UserError(Exception):
    """The call or an input is wrong. Exit status 2."""


class RunError(Exception):
    """A server, download or measurement failed. Exit status 1."""


def printable(text: str) -> str:
    """Replaces the control characters with which a server's or a log's text could steer a terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def several(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def unknown(what: str, name: object, choices: Iterable[str]) -> UserError:
    """An error for a mistyped name, which offers the nearest right one."""
    names = list(choices)
    if nearest := get_close_matches(str(name).lower(), names, n=1):
        return UserError(f"Unknown {what} '{name}': did you mean '{nearest[0]}'?")
    return UserError(f"Unknown {what} '{name}': " + (f"use one of {', '.join(names)}." if names else "remove it."))
