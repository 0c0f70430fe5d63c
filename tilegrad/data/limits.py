"""How large a data set may be. What passes a limit is refused before it is read."""

import os
import resource
from contextlib import suppress
from pathlib import Path

MOST_CLASSES = 50_000
MOST_FEATURES = 20_000  # of a table, once its categories have a column each


def memory() -> int:
    """The machine's, or less if the process or its container is allowed less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):  # "max" stands for no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(x for x in limits if x > 0)


def check_fits(what: object, nbytes: int, share: int) -> None:
    """`share` is about how many times its own size the data takes while it is prepared."""
    if nbytes > (limit := memory() // share):
        raise ValueError(
            f"{what} takes {nbytes:,} bytes, and the limit is {limit:,}, 1/{share} of the memory"
        )


def read_fitting(path: Path, share: int) -> bytes:
    """All of a file that passes `check_fits`. A pipe or a device tells no size, and may not end."""
    check_fits(path, path.stat().st_size, share)
    with path.open("rb") as file:
        data = file.read(-1 if path.is_file() else memory() // share + 1)
    check_fits(f"the start of {path}", len(data), share)
    return data
