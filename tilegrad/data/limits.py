"""How large a data set may be. What passes a limit is refused before it is read."""

import os

MOST_CLASSES = 50_000
MOST_FEATURES = 20_000  # of a table, once its categories have a column each


def memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_fits(what: object, nbytes: int, share: int) -> None:
    """`share` is about how many times its own size the data takes while it is prepared."""
    if nbytes > (limit := memory() // share):
        raise ValueError(
            f"{what} takes {nbytes:,} bytes, and the limit is {limit:,}, "
            f"1/{share} of this machine's memory"
        )
