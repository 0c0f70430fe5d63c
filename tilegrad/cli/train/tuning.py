"""`--tune`: its budget, and the table of measured choices, which a checkpoint carries along."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import get_default_device


@contextmanager
def own_table() -> Iterator[None]:
    """A run neither takes nor leaves choices in its process."""
    device = get_default_device()
    before = device.target.tuned
    device.retarget({})
    try:
        yield
    finally:
        device.retarget(before)


def tuning_state(seconds: float) -> dict[str, Any]:
    device = get_default_device()
    table = {name: dict(fields) for name, fields in device.target.tuned.items()}
    return {"seconds": seconds, "card": device.card, "table": table}


def resume_tuning(state: dict[str, Any] | None) -> float:
    """Takes up a saved run's table, unless it is another card's. Returns the run's budget."""
    if state is None:
        return 0
    if state["card"] == (device := get_default_device()).card:
        device.retarget(state["table"])
    return float(state["seconds"])
