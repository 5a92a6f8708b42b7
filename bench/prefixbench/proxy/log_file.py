"""A private file of JSON lines, which holds only whole lines."""

import os
from pathlib import Path

from prefixbench.core.errors import RunError, UserError, several
from prefixbench.core.messages import Json
from prefixbench.wire.json_bytes import encode


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = 0
        try:
            self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb", buffering=0)
        except OSError as error:
            raise UserError(f"Cannot create {path} ({error.strerror}): give --out a new file.") from None

    def append(self, line: Json) -> None:
        data = encode(line) + b"\n"
        size_before = self._file.tell()
        try:
            while data:  # a disk that fills up takes a part, and refuses the next write
                data = data[self._file.write(data) :]
        except OSError as error:
            self._file.truncate(size_before)
            raise RunError(
                f"Cannot write to {self.path} ({error.strerror}), so recording has stopped. "
                f"The file holds {several(self.lines, 'whole request')}: make room, and record to a new file."
            ) from None
        self.lines += 1

    def close(self) -> None:
        self._file.close()
