"""The workloads through `from_torch`, beside the handwritten ones: `python -m bench.converted`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilegrad
from tilegrad import Tensor
from tilegrad.autodiff import GradManager
from tilegrad.jit import trace
from tilegrad.testing.timer import side_by_side

from .results import duration
from .torch_models import TWINS
from .training import Training


def converted(name: str, batch_size: int | None = None, lr: float | None = None) -> Training:
    """A workload whose model is its PyTorch twin, with the handwritten one's first weights."""
    training = Training(name, batch_size, lr)
    weights = training.model.state_dict()
    training.model = model = tilegrad.from_torch(TWINS[name][0](), training.batch(0)[:1])
    model.load_state_dict(model.state_dict() | weights)
    workload = training.workload
    training.optimizer = workload.optimizer(model.parameters(), lr=lr or workload.lr)
    training.gm = GradManager().attach(model.parameters())
    return training


def static_step(training: Training) -> Callable[[], Any]:
    return partial(trace(training.step, static=True), *map(Tensor, training.batch(0)))


def launches(step: Callable[[], Any]) -> int:
    with tilegrad.profile() as profile:
        step()
    return len(profile.launches)


def main() -> None:
    for name in TWINS:
        steps = {"by hand": static_step(Training(name, lr=1e-4))}
        steps["from torch"] = static_step(converted(name, lr=1e-4))
        times = side_by_side(steps, 10)
        figures = (
            f"{who} {duration(times[who])}, {launches(steps[who])} launches" for who in steps
        )
        print(f"{name}: {'; '.join(figures)}; ratio {times['from torch'] / times['by hand']:.2f}")


if __name__ == "__main__":
    main()
