"""Mooncake-format traces: for each request, its lengths and the hashes of its blocks, but no text."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from prefixbench.core.errors import UserError
from prefixbench.logs.reading import BadLines, values

BLOCK_SIZES_TOKENS = (512, 16, 32, 64, 128, 256, 1024, 2048)  # Mooncake's own comes first


class Row(msgspec.Struct):
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    hash_ids: Annotated[list[int | str], msgspec.Meta(min_length=1)]
    output_length: int = 1
    timestamp: float | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1)] | None = None
    chat_id: int | None = None  # only in Qwen-Bailian's variant, whose times are seconds


@dataclass(frozen=True)
class Trace:
    rows: list[Row]
    block_tokens: int


def is_trace(path: Path) -> bool:
    try:
        first = (
            [value for _, value in islice(values(path, BadLines(path, lambda _: None)), 3)] if path.is_file() else []
        )
    except UserError:
        return False
    return any(isinstance(value, dict) and "hash_ids" in value for value in first)


def read_trace(path: Path, note: Callable[[str], None]) -> Trace:
    rows = []
    with closing(BadLines(path, note)) as bad:
        for place, value in values(path, bad):
            try:
                rows.append(msgspec.convert(value, Row))
            except msgspec.ValidationError as error:
                bad.add(place, error)
    if not rows:
        raise UserError(f"{path} is not a block trace: each line needs input_length and hash_ids.")
    sizes = [rows[0].block_size] if rows[0].block_size else BLOCK_SIZES_TOKENS
    for size in sizes:
        if all(len(row.hash_ids) == math.ceil(row.input_length / size) for row in rows):
            return Trace(rows, size)
    raise UserError(f"In {path}, no block size fits every input_length with its hash_ids: give each line a block_size.")
