"""Opens a file that may be compressed with gzip or Zstandard."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)  # what reading cut or damaged data raises
GZIP_MARK = b"\x1f\x8b"
ZSTD_MARK = b"\x28\xb5\x2f\xfd"
ZSTD_STEP_BYTES = 1024  # so little that one step cannot fill the memory


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    with io.BufferedReader(io.FileIO(path), 1 << 20) as raw:
        head = raw.peek(4)[:4]
        if head.startswith(GZIP_MARK):
            yield gzip.GzipFile(fileobj=raw)
        elif head == ZSTD_MARK:
            yield io.BufferedReader(_ZstdFile(raw))
        else:
            yield raw


class _ZstdFile(io.RawIOBase):
    """Raises EOFError for a cut or damaged file. The library's own reader ends a cut one in silence."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._pieces, self._piece = _zstd_pieces(file), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._piece.readinto(buffer)):
            piece = next(self._pieces, None)
            if piece is None:
                break
            self._piece = io.BytesIO(piece)
        return size


def _zstd_pieces(file: io.BufferedIOBase) -> Iterator[bytes]:
    import zstandard

    decompressor = zstandard.ZstdDecompressor()
    frame = decompressor.decompressobj()
    while data := frame.unused_data or file.read(ZSTD_STEP_BYTES):
        if frame.eof:
            frame = decompressor.decompressobj()
        try:
            yield frame.decompress(data)
        except zstandard.ZstdError as error:
            raise EOFError(str(error)) from None
    if not frame.eof:
        raise EOFError("the last frame has no end")
