"""Reads a GGUF file's metadata. The gguf package's reader takes many seconds over a large vocabulary."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefixbench.core.errors import UserError
from prefixbench.core.messages import Json

NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
MOST_ITEMS = 4_000_000  # the largest vocabularies have under a million merges
_LENGTH = struct.Struct("<Q")
_FIRST_SHARD = re.compile(r"-00001(?=-of-\d{5}\.gguf$)")


@dataclass(frozen=True)
class GgufFile:
    metadata: Json
    parameters: int
    size_bytes: int


def read_gguf(path: Path) -> GgufFile:
    """Reads a model, whose other shards lie beside the first."""
    first = _read_shard(path)
    if first.metadata.get("split.no"):
        raise UserError(f"{path.name} is a later part of a model: name its first file, numbered 00001.")
    count = first.metadata.get("split.count")
    shards = [first]
    for number in range(2, count + 1) if isinstance(count, int) and _FIRST_SHARD.search(path.name) else ():
        shards.append(_read_shard(path.with_name(_FIRST_SHARD.sub(f"-{number:05}", path.name))))
    parameters = sum(shard.parameters for shard in shards)
    return GgufFile(first.metadata, parameters, sum(shard.size_bytes for shard in shards))


def _read_shard(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Reader(data).file()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (struct.error, OverflowError, KeyError, TypeError, ValueError, ZeroDivisionError):
        raise UserError(f"{path} is damaged, cut short or not GGUF version 2 or 3: download it again.") from None


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 0

    def file(self) -> GgufFile:
        from gguf import GGML_QUANT_SIZES

        magic, version = self._unpack("4sI")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("unknown format")
        tensors, entries = self._count(), self._count()
        metadata = {}
        for _ in range(entries):
            key = self._strings(1)[0]
            metadata[key] = self._value()
        parameters = data_bytes = 0
        for _ in range(tensors):
            self._strings(1)
            (dimensions,) = self._unpack("I")
            if dimensions > 8:
                raise ValueError("too many dimensions")
            *sizes, kind, offset = self._unpack(f"{dimensions}QIQ")
            block_values, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))  # a newer type counts as empty
            parameters += math.prod(sizes)
            data_bytes = max(data_bytes, offset + math.prod(sizes) // block_values * block_bytes)
        if self._at + data_bytes > len(self._data):
            raise ValueError("cut short")
        return GgufFile(metadata, parameters, len(self._data))

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values

    def _count(self) -> int:
        (count,) = self._unpack("Q")
        if count > MOST_ITEMS:
            raise ValueError("too many items")
        return int(count)

    def _value(self) -> Any:
        (kind,) = self._unpack("I")
        if kind != ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self._unpack("I")
        return self._values(kind, self._count())

    def _values(self, kind: int, count: int) -> list[Any]:
        return self._strings(count) if kind == STRING else list(self._unpack(f"{count}{NUMBER_FORMATS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        data, at, strings = self._data, self._at, []
        for _ in range(count):
            (length,) = _LENGTH.unpack_from(data, at)
            if length > MOST_ITEMS:
                raise ValueError("too long a string")
            at += _LENGTH.size + length
            strings.append(data[at - length : at].decode(errors="replace"))
        self._at = at
        return strings
