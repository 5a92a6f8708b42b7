"""Finds the cause of a crash in a server's log, whose last lines are often only a backtrace."""

import re
from collections.abc import Sequence

MOST_CAUSES = 3
_CAUSE = re.compile(
    r"out of memory|GGML_ASSERT|\.(?:cpp|cu|c|h|m):\d+: \S|\berror(?: \w+ \w+)?:|\bfailed to (?:load|allocate|open)"
    r"|\b\w+(?:Error|Exception): |what\(\):|No such file or directory|Illegal instruction",
    re.IGNORECASE,
)
# Warnings, a debugger's lines, quoted source, and errors that only point at an earlier one.
_NO_CAUSE = re.compile(
    r"\bwarn(?:ing)?\b|\w+Warning\b|\bignor(?:e|ing)\b|^#\d+ |^\d+\s+\S+: No such file|\b(?:raise|except) \w+"
    r"|see root cause above|see stack trace",
    re.IGNORECASE,
)


def cause_lines(lines: Sequence[str]) -> list[str]:
    """Gives the last few different lines that state a fault, in their order."""
    faults = [line.strip() for line in lines if _CAUSE.search(line[:1000]) and not _NO_CAUSE.search(line[:1000])]
    return list(dict.fromkeys(faults))[-MOST_CAUSES:]
