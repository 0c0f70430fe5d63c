"""The ways to make a training step that `steps` compares: ours, and PyTorch's at its best."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import tilegrad

from . import rival
from .torch_models import TWINS
from .training import Training

Step = Callable[[], Any]

RATE = 1e-4  # low, so that no contestant runs into denormals
_LOSS_TOLERANCES = {"float32": 1e-3, "tf32": 5e-3, "bfloat16": 2e-2}


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """TF32 is a switch for the whole process, in both libraries."""

    def allow_tf32(allowed: bool) -> None:
        tilegrad.set_matmul_precision("tf32" if allowed else "float32")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed

    allow_tf32(precision == "tf32")
    try:
        yield
    finally:
        allow_tf32(False)


def twin(training: Training) -> Any:
    """PyTorch's network with the same weights, on the CPU."""
    model = TWINS[training.name][0]()
    state = {key: torch.tensor(x) for key, x in training.model.state_dict().items()}
    model.load_state_dict(model.state_dict() | state)
    return model


def their_loss(model: Any, precision: str, x: Any, labels: Any) -> Any:
    # The cache of cast weights would outlive a captured graph's update.
    with torch.autocast(x.device.type, torch.bfloat16, precision == "bfloat16", False):
        return torch.nn.functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())


def ours(name: str, size: int, precision: str = "float32", **mode: Any) -> partial[Any]:
    """Each contestant has its own model."""
    return Training(name, size, RATE, precision == "bfloat16").on_one_batch(**mode)


def with_own_table(step: Step) -> Step:
    """A tuned trace's choices hold for its whole process, and here must not reach the others."""
    device = tilegrad.get_default_device()
    own: list[Any] = [device.target, {}]

    def call() -> Any:
        others = device.target, device.plans
        device.target, device.plans = own
        try:
            return step()
        finally:
            own[:] = device.target, device.plans
            device.target, device.plans = others

    return call


def theirs(
    name: str, size: int, precision: str = "float32", graphed: bool = False, **compiling: Any
) -> Step:
    training = Training(name, size)
    model = twin(training).to(rival.DEVICE, memory_format=torch.channels_last)
    optimizer = TWINS[name][1](model.parameters(), RATE, fused=True)
    for group in optimizer.param_groups:
        group["capturable"] = graphed
    x, labels = map(rival.tensor, training.batch(0))

    def loss_of(x: Any, labels: Any) -> Any:
        return their_loss(model, precision, x, labels)

    forward = torch.compile(loss_of, dynamic=False, **compiling) if compiling else loss_of

    def step() -> Any:
        loss = forward(x, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def contestants(
    name: str, size: int, precision: str, compiles: bool, tune: float
) -> dict[str, Step]:
    """All have made one step, with the same loss. Those of PyTorch start with "torch"."""
    our, their = partial(ours, name, size, precision), partial(theirs, name, size, precision)
    steps: dict[str, Step] = {"static": our(static=True, opt_level=1)}
    if tune:
        steps["static"] = with_own_table(steps["static"])  # so that both pay for that
        steps["tuned"] = with_own_table(our(static=True, opt_level=1, tune=tune))
    steps |= {"traced": our(static=False), "eager": our(), "torch eager": their()}
    if compiles:
        torch.compiler.reset()
        steps["torch.compile"] = their(mode="default")
        steps["torch max-autotune"] = their(mode="max-autotune")
    if compiles and rival.ON_GPU:
        steps["torch reduce-overhead"] = their(mode="reduce-overhead")
    losses = {who: step().item() for who, step in steps.items()}
    slack = _LOSS_TOLERANCES[precision] * abs(losses["static"])
    if not all(abs(loss - losses["static"]) <= slack for loss in losses.values()):
        raise AssertionError(f"the first losses differ: {losses}")
    if rival.ON_GPU:  # these copy no batch in and no loss out, as our static step does
        steps["torch CUDA graph"] = rival.captured(their(graphed=True))
    if compiles and rival.ON_GPU:
        steps["torch.compile, captured"] = rival.captured(their(graphed=True, mode="default"))
        tuned = their(graphed=True, mode="max-autotune-no-cudagraphs")
        steps["torch max-autotune, captured"] = rival.captured(tuned)
    return steps
