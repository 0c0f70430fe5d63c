"""Each workload's gradients beside PyTorch's, so that a GPU which computes wrongly shows it."""

from functools import partial

import numpy as np

from tilegrad import Tensor
from tilegrad.jit import trace

from . import rival
from .contestants import computing_in, their_loss, twin
from .results import Results, Row
from .training import Training, batch_sizes

# Rounding flips ReLUs, so PyTorch's own error at the same precision is the measure. This is the
# floor, for where that happens to be tiny.
_LEAST_ERRORS = {"float32": 2e-3, "tf32": 5e-2, "bfloat16": 1e-1}
_TIMES_THEIRS = 4


def _their_gradients(training: Training, precision: str) -> dict[str, np.ndarray]:
    model = twin(training).to(rival.DEVICE)
    x, labels = map(rival.tensor, training.batch(0))
    if precision == "float64":
        model, x = model.double(), x.double() if x.is_floating_point() else x
    their_loss(model, precision, x, labels).backward()
    return {key: p.grad.cpu().numpy() for key, p in model.named_parameters()}


def _error(found: dict[str, np.ndarray], exact: dict[str, np.ndarray]) -> float:
    """The worst weight's, as a share of its gradient's norm or of a hundredth of the largest."""
    norms = {key: np.linalg.norm(x) for key, x in exact.items()}
    floor = max(norms.values()) / 100
    errors = [np.linalg.norm(found[key] - exact[key]) / max(norms[key], floor) for key in exact]
    return float(np.max(errors))  # which, unlike Python's, keeps a NaN


def _compare(name: str, size: int, precision: str, tune: float) -> Row:
    training = Training(name, size, bfloat16=precision == "bfloat16")
    named = dict(training.model.named_parameters())

    @trace(static=True, opt_level=1, tune=tune)
    def gradients(x: Tensor, labels: Tensor) -> list[Tensor | None]:
        training.backward(x, labels)
        found = [p.grad for p in named.values()]
        training.optimizer.clear_grad()
        return found

    exact = _their_gradients(training, "float64")
    with computing_in(precision):
        theirs = _error(_their_gradients(training, precision), exact)
        for _ in range(4):  # the last is a graph's replay
            found = gradients(*training.batch(0))
    ours = _error({key: x.numpy() for key, x in zip(named, found, strict=True)}, exact)
    if not ours <= max(_LEAST_ERRORS[precision], _TIMES_THEIRS * theirs):
        raise AssertionError(f"our gradients err by {ours:.2g}, and PyTorch's by {theirs:.2g}")
    return {"our error": ours, "torch error": theirs}


def _show(row: Row) -> str:
    errors = f"{row['our error']:.1e} from float64, and PyTorch's {row['torch error']:.1e}"
    return f"{row['name']:<20}{errors}"


def run(results: Results, seconds: float, quick: bool, tune: float) -> None:
    for precision in rival.PRECISIONS:
        for name, size in batch_sizes(quick).items():
            compare = partial(_compare, name, size, precision, tune)
            results.add(f"{name} {precision}", compare, _show)
