"""Counts once what a log holds twice: a copied file, or the calls that a resumed or forked session repeats."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from pathlib import Path

from prefixbench.core.messages import Message
from prefixbench.core.requests import Call
from prefixbench.logs.base import Log
from prefixbench.logs.compression import DAMAGE, opened

HEAD_BYTES = 1 << 16


def without_copies(files: list[Path], log: Log) -> list[Path]:
    """Keeps the first of the files that have the same content, compressed or not."""
    if len(files) == 1:
        return files
    whole = cache(_digest)
    first_with_head: dict[Hashable, Path] = {}
    seen: set[Hashable] = set()
    kept = []
    for file in files:
        first = first_with_head.setdefault(_digest(file, only_head=True), file)
        if first != file:  # only files that begin alike are read twice
            seen.add(whole(first))
            if whole(file) in seen:
                log.counts["A file is a copy of another, and counts once"] += 1
                continue
            seen.add(whole(file))
        kept.append(file)
    return kept


def _digest(path: Path, only_head: bool = False) -> Hashable:
    """A file that cannot be read here equals no other, and its reader names the cause."""
    if not path.is_file():
        return path
    try:
        with opened(path) as file:
            digest = hashlib.sha256(file.read(HEAD_BYTES))
            while not only_head and (block := file.read(HEAD_BYTES)):
                digest.update(block)
    except (OSError, *DAMAGE):
        return path
    return digest.digest()


def drop_repeated_calls(log: Log) -> None:
    """Keeps the first of the calls that have one identity.

    A conversation that repeats another and then goes on continues it, or branches from it if that went on too.
    """
    originals: dict[Hashable, Call] = {}
    newest: dict[str, Call] = {}
    last_repeated: dict[str, Call] = {}
    renamed: dict[str, str] = {}
    system_swaps: dict[int, Message] = {}
    kept = []
    for call in log.calls:
        identity, name = log.identities.get(id(call)), call.conversation
        if identity in originals:
            last_repeated[name] = originals[identity]
            own, first = call.request.messages[0], originals[identity].request.messages[0]
            if own is not first and own["role"] == first["role"] == "system":
                system_swaps[id(own)] = first  # two files may size the stand-in for one system prompt differently
            log.counts["A call that the log holds twice counts once"] += 1
            continue
        if identity is not None:
            originals[identity] = call
        original = last_repeated.pop(name, None)
        if original and name and name not in newest and name not in renamed:
            if newest[original.conversation] is original:
                renamed[name] = original.conversation
            else:
                call.branched_from = original.request
        if system := system_swaps.get(id(call.request.messages[0])):
            call.request = replace(call.request, messages=(system, *call.request.messages[1:]))
        call.conversation = renamed.get(name, name)
        newest[call.conversation] = call
        kept.append(call)
    log.calls = kept
    log.identities.clear()
