"""Reads a file, and writes one whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

File = str | os.PathLike[str] | BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended and it is on disk."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()  # a link goes on pointing at its file
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename == str(temporary):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    with suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_bytes(f: File, *data: Any) -> None:
    opened = replacing(Path(f).expanduser()) if isinstance(f, str | os.PathLike) else nullcontext(f)
    with opened as file:
        for piece in data:
            file.write(piece)


def read_bytes(op: str, f: File) -> tuple[str, bytes]:
    """A name to blame, and all that the file holds."""
    if isinstance(f, str | os.PathLike):
        return os.fspath(f), Path(f).expanduser().read_bytes()
    if not hasattr(f, "read"):
        raise TypeError(f"{op}: needs a path or a binary file, got {type(f).__name__}")
    if not isinstance(data := f.read(), bytes):
        raise TypeError(f'{op}: the file must be opened with "rb"')
    return getattr(f, "name", "the file"), data
