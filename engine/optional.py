"""Libraries that only one feature needs."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingLibrary(ImportError):
    pass


@contextmanager
def needing(library: str, feature: str) -> Iterator[None]:
    """Around an import, makes a failure name the command that installs the library."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        raise MissingLibrary(f"{feature} needs {library}: pip install {library}") from None
