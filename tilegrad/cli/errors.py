"""Mistakes that the command line reports in one line, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """Something is wrong with the arguments or the files that they name."""


@contextmanager
def blaming_the_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from error


@contextmanager
def reporting(action: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = error.filename or path
        raise UserError(f"cannot {action} {where}: {error.strerror or error}") from None
