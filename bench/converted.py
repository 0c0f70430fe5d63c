"""The workloads through `from_torch`, beside the handwritten ones."""

from collections.abc import Callable
from typing import Any

import tilegrad
from tilegrad.testing.timer import side_by_side

from .contestants import RATE
from .results import Row, duration, timed
from .torch_models import TWINS
from .training import Training


def converted(name: str, batch_size: int | None = None, lr: float | None = None) -> Training:
    """A workload whose model is its PyTorch twin, with the handwritten one's first weights."""
    training = Training(name, batch_size, lr)
    model = tilegrad.from_torch(TWINS[name][0](), training.batch(0)[:1])
    model.load_state_dict(model.state_dict() | training.model.state_dict())
    training.adopt(model, lr)
    return training


def launches(step: Callable[[], Any]) -> int:
    with tilegrad.profile() as profile:
        step()
    return len(profile.launches)


def beside_handwritten(name: str, size: int, seconds: float) -> Row:
    steps = [make(name, size, RATE).on_one_batch(static=True) for make in (converted, Training)]
    ours, by_hand = side_by_side(dict(zip("ab", steps, strict=True)), seconds).values()
    counts = dict(zip(("launches", "launches by hand"), map(launches, steps), strict=True))
    return timed(ours, by_hand) | counts


def show(row: Row) -> str:
    launched = f"{row['launches']} launches against {row['launches by hand']}"
    took = f"{duration(row['seconds'])}, {row['ratio']:.2f} of the handwritten model's time"
    return f"{row['name']}: a static step takes {took}, and {launched}"
