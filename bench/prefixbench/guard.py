"""Runs a server, and kills it when prefixbench goes away, even by `kill -9`.

A script of its own, on the standard library alone: guard.py LOG SCRATCH_DIR COMMAND...
It keeps keys and paths out of the log that it writes, so the rules for finding them in text are here.
Its standard input is a pipe from the parent, which the system closes when the parent ends.
"""

import contextlib
import ctypes
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

_PATH = re.compile(r"(?<![\w.…/])(?:file://)?(/[\w.+@~-]+)(?:/[\w.+@~-]+)*/([\w.+@~-]+)")
GRACE_S = 5
PR_SET_PDEATHSIG = 1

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


def without_paths(text: str) -> str:
    """Cuts this machine's absolute paths to their last part, and hides keys. Routes such as /v1/models stay."""
    text = without_secrets(text)
    return _PATH.sub(lambda found: f"…/{found[2]}" if os.path.isdir(found[1]) else found[0], text)  # noqa: PTH112


def _secrets_in(command: tuple[str, ...]) -> list[str]:
    """Finds the keys in a command line, which a server may repeat in any wording. A short one would match too much."""
    words = [word for argument in command for word in re.split(r"[=\s]+", argument, maxsplit=1)]
    return [value for flag, value in itertools.pairwise(words) if is_secret_flag(flag) and re.match(r"[^-].{5}", value)]


def _end_with_guard() -> None:
    """For when the guard itself is killed, as Ray does on a node that it gives up."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def main(log: str, scratch: str, *command: str) -> int:
    with Path(log).open("a", buffering=1, encoding="utf-8") as file:
        try:
            server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=scratch,
                process_group=0,
                preexec_fn=_end_with_guard,
                errors="replace",
            )
        except OSError as error:
            file.write(without_paths(f"{error}\n"))
            return 127

        def send(signal_number: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal_number)

        def stop(*_: object) -> None:
            send(signal.SIGTERM)
            signal.alarm(GRACE_S)

        def watch_parent() -> None:
            os.read(0, 1)
            stop()

        def copy_log() -> None:
            secrets = _secrets_in(command)
            for line in server.stdout or ():
                for secret in secrets:
                    line = line.replace(secret, HIDDEN)
                file.write(without_paths(line))

        signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGKILL))
        signal.signal(signal.SIGTERM, stop)
        copier = threading.Thread(target=copy_log, daemon=True)
        copier.start()
        threading.Thread(target=watch_parent, daemon=True).start()
        status = server.wait()
        send(signal.SIGKILL)  # workers that outlived it
        copier.join(GRACE_S)
    shutil.rmtree(scratch, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
