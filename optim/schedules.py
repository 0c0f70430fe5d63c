"""Learning-rate schedules. Each is a function of the count of its steps, and has no other state."""

import copy
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ..engine.observers import observers
from ..engine.ops.arguments import as_count
from ..engine.state import check_keys
from ..engine.tensor import Tensor
from .optimizer import Optimizer

PerGroup = float | Sequence[float]


class LRScheduler:
    """Sets each group's "lr" at every `step()`, be that once an epoch or once a batch.

    A subclass defines `get_lr()`, in terms of `current_epoch` and `base_lrs`.
    """

    def __init__(self, optimizer: Optimizer, current_epoch: int = -1) -> None:
        name = type(self).__name__
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{name}: needs an Optimizer, got {type(optimizer).__name__}")
        if current_epoch != -1 and any("initial_lr" not in g for g in optimizer.param_groups):
            raise KeyError(
                f"{name}: to start at epoch {current_epoch + 1}, each group needs its "
                '"initial_lr": load the optimizer\'s state first'
            )
        self.optimizer, self.current_epoch = optimizer, current_epoch
        self.base_lrs: list[float] = []
        self.step()

    def get_lr(self) -> list[float]:
        """The learning rate of each group at `current_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def step(self, epoch: int | None = None) -> None:
        """Moves on by one, or to `epoch`."""
        if observers.recorder is not None:
            observers.recorder.forbid("step a schedule")
        self.current_epoch = self.current_epoch + 1 if epoch is None else epoch
        groups = self.optimizer.param_groups
        # A group that was added later joins the schedule from its own rate.
        for group in groups[len(self.base_lrs) :]:
            lr = group["lr"]  # a tensor gives way to numbers, which a static trace follows
            group.setdefault("initial_lr", float(lr) if isinstance(lr, Tensor) else lr)
            self.base_lrs.append(group["initial_lr"])
        for group, lr in zip(groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        """The settings and the position. The optimizer and any functions are left out."""
        own = {name: x for name, x in vars(self).items() if name not in ("optimizer", "lr_lambda")}
        return copy.deepcopy({name: x for name, x in own.items() if not callable(x)})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave, and sets the optimizer's rates to match."""
        check_keys("a schedule's", state_dict, "current_epoch")
        if unknown := sorted(set(state_dict) - set(vars(self))):
            raise KeyError(f"load_state_dict: {type(self).__name__} has no {', '.join(unknown)}")
        saved, own = len(state_dict.get("base_lrs", ())), len(self.optimizer.param_groups)
        if saved > own:
            raise ValueError(f"load_state_dict: the schedule is for {saved} groups, not {own}")
        vars(self).update(copy.deepcopy(dict(state_dict)))
        self.step(self.current_epoch)

    def _per_group(self, name: str, value: Any, optimizer: Optimizer) -> list[Any]:
        groups = len(optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * groups
        if len(values) != groups:
            raise ValueError(
                f"{type(self).__name__}: {name} has {len(values)} items for {groups} groups"
            )
        return values


class MultiStepLR(LRScheduler):
    """lr = initial * gamma ** k, where k counts the `milestones` that have been reached."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        current_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, current_epoch)

    def get_lr(self) -> list[float]:
        factor = self.gamma ** bisect_right(self.milestones, self.current_epoch)
        return [base * factor for base in self.base_lrs]


class StepLR(LRScheduler):
    """At step t, lr = initial * gamma ** (t // step_size).

    >>> optimizer = optim.SGD([Parameter([1.0])], lr=1.0)
    >>> optim.StepLR(optimizer, step_size=1, gamma=0.5).step()
    >>> optimizer.param_groups[0]["lr"]
    0.5
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = as_count("StepLR", "step_size", step_size, least=1), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        factor = self.gamma ** (self.current_epoch // self.step_size)
        return [base * factor for base in self.base_lrs]


class ExponentialLR(StepLR):
    """At step t, lr = initial * gamma ** t."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`. A list gives each group a function of its own."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        functions = self._per_group("lr_lambda", self.lr_lambda, self.optimizer)
        return [b * f(self.current_epoch) for b, f in zip(self.base_lrs, functions, strict=True)]


def _half_cosine(fraction: float) -> float:
    """Rises from 0 to 1 as `fraction` does."""
    return (1 - math.cos(math.pi * fraction)) / 2


class CosineAnnealingLR(LRScheduler):
    """Half a cosine from the initial rate down to `eta_min`, over `T_max` steps.

    At step t it is `eta_min + (initial - eta_min) * (1 + cos(pi * t / T_max)) / 2`.
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not T_max > 0:
            raise ValueError(f"CosineAnnealingLR: T_max must be above 0, got {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = 1 - _half_cosine(self.current_epoch / self.T_max)
        return [self.eta_min + (base - self.eta_min) * left for base in self.base_lrs]


class OneCycleLR(LRScheduler):
    """Rises from `max_lr / div_factor` to `max_lr`, then falls `final_div_factor` below its start.

    Step it after each batch, `total_steps` or `epochs * steps_per_epoch` times. The rise takes the
    share `pct_start` of them. With `three_phase`, the fall back to the start takes as long again.
    With `cycle_momentum`, the momentum (or Adam's first beta) moves the opposite way, between
    `max_momentum` and `base_momentum`. `anneal_strategy` is "cos" or "linear".
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1:
            raise ValueError(
                "OneCycleLR: needs total_steps, or epochs and steps_per_epoch, above 0"
            )
        if not 0 <= pct_start <= (most := 0.5 if three_phase else 1):
            raise ValueError(f"OneCycleLR: pct_start must be from 0 to {most}, got {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                f'OneCycleLR: anneal_strategy must be "cos" or "linear", got {anneal_strategy!r}'
            )
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.param_groups[0]):
            raise ValueError(
                f"OneCycleLR: {type(optimizer).__name__} has no momentum: pass cycle_momentum=False"
            )
        self.max_lr, self.div_factor, self.final_div_factor = max_lr, div_factor, final_div_factor
        self.pct_start, self.three_phase = pct_start, three_phase
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        self.base_momentum, self.max_momentum = base_momentum, max_momentum
        super().__init__(optimizer, last_epoch)

    def _along(self, start: float, turn: float, end: float) -> float:
        """The value at this step, on a curve from `start` through `turn` to `end`."""
        rise = self.pct_start * self.total_steps - 1
        back = [(2 * rise, start)] if self.three_phase else []
        points = [(0, start), (rise, turn), *back, (self.total_steps - 1, end)]
        for (first, old), (last, new) in pairwise(points):
            if self.current_epoch < last:
                fraction = (self.current_epoch - first) / (last - first)
                moved = _half_cosine(fraction) if self.anneal_strategy == "cos" else fraction
                return old + (new - old) * moved
        return end

    def get_lr(self) -> list[float]:
        return [
            self._along(start := peak / self.div_factor, peak, start / self.final_div_factor)
            for peak in self._per_group("max_lr", self.max_lr, self.optimizer)
        ]

    def step(self, epoch: int | None = None) -> None:
        """Moves on by one, or to `epoch`. Past the last step, the values stay at their ends."""
        super().step(epoch)
        if not self.cycle_momentum:
            return
        lows = self._per_group("base_momentum", self.base_momentum, self.optimizer)
        highs = self._per_group("max_momentum", self.max_momentum, self.optimizer)
        for group, low, high in zip(self.optimizer.param_groups, lows, highs, strict=True):
            momentum = self._along(high, low, high)
            if "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            else:
                group["momentum"] = momentum
