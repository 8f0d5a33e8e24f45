"""The bytes of a file, a pipe or standard input, unpacked, so that they can be read again."""

import gzip
import hashlib
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from duly.model.errors import Misuse
from duly.seasons.files.tables import unreadable

STDIN = "-"
MAX_UNPACKED = 2 * 1024**3
_BLOCK = 1024 * 1024
_GZIP = b"\x1f\x8b"


class SourceFile:
    """An open file, with its size and its SHA-256."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        with self.reading() as raw:
            self.digest = hashlib.file_digest(raw, "sha256").hexdigest()

    @contextmanager
    def reading(self) -> Iterator[io.BufferedReader]:
        """Read from the start. A reading that this one interrupts then goes on where it was."""
        offset = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        try:
            with open(self._descriptor, "rb", closefd=False) as raw:
                yield raw
        finally:
            os.lseek(self._descriptor, offset, os.SEEK_SET)


@contextmanager
def open_source(path: str) -> Iterator[SourceFile]:
    """Open a file, whatever its name says of its contents. The path `-` is standard input."""
    with ExitStack() as stack:
        try:
            raw = _stdin() if path == STDIN else stack.enter_context(Path(path).open("rb"))
            if path == STDIN or not Path(path).is_file():
                raw = _copy(raw, stack)
            if os.pread(raw.fileno(), len(_GZIP), 0) == _GZIP:
                raw = _copy(gzip.GzipFile(fileobj=raw, mode="rb"), stack)
            source = SourceFile(raw.fileno())
        except (FileNotFoundError, IsADirectoryError):
            raise Misuse(
                f"there is no file {path!r}; give a file, or - for standard input"
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise unreadable(
                f"its gzip is cut short or damaged ({error}); fetch it again"
            ) from None
        except OSError as error:
            raise Misuse(f"cannot read {path!r}, or copy it to TMPDIR: {error}") from None
        yield source


def _stdin() -> IO[bytes]:
    if sys.stdin is None or sys.stdin.isatty():
        raise Misuse("- reads standard input, and nothing is piped to it; pipe a file, or name one")
    return sys.stdin.buffer


def _copy(raw: IO[bytes] | gzip.GzipFile, stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 - the stack closes it
    while block := raw.read(_BLOCK):
        if copy.tell() + len(block) > MAX_UNPACKED:
            raise unreadable(
                "it is over the limit of 2 GiB for what is piped or unpacked; give the plain file"
            )
        copy.write(block)
    copy.seek(0)
    return copy
