"""`GradScaler`, which keeps small gradients from vanishing in float16."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from ..engine.autodiff.manager import GradManager, Tensors, seeds
from ..engine.ops.copies import as_tensor
from ..engine.ops.gradients import gradient_norm, map_gradients, with_gradients
from ..engine.ops.pointwise import maximum, minimum, where
from ..engine.state import check_keys
from ..engine.tensor import Tensor
from ..kernels.dtypes import bool_, float32
from ..kernels.gradients import scaled
from .verdict import forget_verdicts, give_verdict, verdict_on

# Between these, neither the scale nor its inverse can reach 0 or infinity, and then stay there.
_LEAST_SCALE, _MOST_SCALE = 2.0**-64, 2.0**64


def _state(value: Any, like: Tensor | None = None) -> Tensor:
    tensor = Tensor(value, device=None if like is None else like.device)
    tensor._claim()
    return tensor


def _checked_scale(scale: float) -> float:
    if not _LEAST_SCALE <= scale <= _MOST_SCALE:
        raise ValueError(f"GradScaler: the scale must be from 2**-64 to 2**64, got {scale}")
    return float(scale)


class GradScaler:
    """Multiplies the loss by a scale before backward, and divides the gradients by it afterwards.

        with gm, autocast():
            scaler.backward(gm, F.cross_entropy(model(x), labels))
        optimizer.step().clear_grad()

    If a gradient is not finite, all become zero, the optimizer's next step is skipped, and the
    scale is multiplied by `backoff_factor`. After `growth_interval` good steps in a row it is
    multiplied by `growth_factor`; an interval of 0 fixes it. The device decides all of this.
    """

    def __init__(
        self,
        init_scale: float = 16.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self._configure(growth_factor, backoff_factor, growth_interval)
        self._scale = _state(_checked_scale(init_scale))
        self._good_steps = _state(0)
        self._overflowed = _state(False)  # since the last update
        # One verdict for each set of tensors, by the id of its first: a GAN has two at a time.
        self._verdicts: dict[int, Tensor] = {}
        self._still_scaled: set[int] = set()  # ids of tensors whose gradients await `unscale`

    def _configure(self, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        if not (growth_factor >= 1 and 0 < backoff_factor <= 1 and growth_interval >= 0):
            raise ValueError(
                "GradScaler: needs growth_factor >= 1, 0 < backoff_factor <= 1 and growth_interval "
                f">= 0, got {growth_factor}, {backoff_factor} and {growth_interval}"
            )
        self.growth_factor, self.backoff_factor = float(growth_factor), float(backoff_factor)
        self.growth_interval = int(growth_interval)

    @property
    def scale_factor(self) -> float:
        """The present scale. Reading it waits for the device."""
        return float(self._scale)

    @scale_factor.setter
    def scale_factor(self, scale: float) -> None:
        self._scale.set_value(_checked_scale(scale))

    def backward(
        self,
        gm: GradManager,
        y: Tensors | None = None,
        dy: Any = None,
        unscale_grad: bool = True,
        update_scale: bool | str = "if_unscale_grad",
    ) -> None:
        """`gm.backward(y, dy)` with `dy` scaled, then `unscale` and then `update`.

        With `unscale_grad=False` the last two are left to the caller, and with
        `update_scale=False` the last one is. Gradients accumulate rightly either way.
        """
        attached = gm.attached_tensors()
        earlier = with_gradients("backward", attached)
        ys, dys = seeds("backward", y, dy)
        # What earlier calls have left must be in the same units as what is about to be added.
        map_gradients([x for x in earlier if id(x) not in self._still_scaled], scaled, self._scale)
        self._still_scaled.update(map(id, earlier))
        forget_verdicts(x for x in attached if x.grad is None)
        gm.backward(ys, [dy * as_tensor(self._scale, float32, dy.device) for dy in dys])
        self._still_scaled.difference_update(map(id, attached))
        self._still_scaled.update(id(x) for x in attached if x.grad is not None)
        if unscale_grad:
            self.unscale(attached)
            if update_scale:
                self.update()

    def unscale(self, grad_tensors: Iterable[Tensor | None]) -> Self:
        """Divides these tensors' gradients by the scale, and decides whether they may be used."""
        owners = with_gradients("unscale", grad_tensors)
        if not owners:
            return self
        self._still_scaled.difference_update(map(id, owners))
        place = self._scale.device
        bad = ~(as_tensor(gradient_norm(owners, math.inf), float32, place) < math.inf)
        self._overflowed |= bad
        for pending in dict.fromkeys(map(verdict_on, owners)):  # on an earlier share of the sum
            bad = bad if pending is None else bad | as_tensor(pending, bool_, place)
        map_gradients(owners, scaled, where(bad, 0.0, 1.0 / self._scale))
        for first in {x.device: x for x in reversed(owners)}.values():
            skip = self._verdicts.get(id(first))
            if skip is None or skip.device is not first.device:
                skip = self._verdicts[id(first)] = _state(False, first)
            skip.set_value(bad)
            for x in owners:
                if x.device is first.device:
                    give_verdict(x, skip)
        return self

    def update(self, new_scale: float | None = None) -> None:
        """Adjusts the scale by what `unscale` has found since the last update, or sets it."""
        if new_scale is not None:
            self.scale_factor = new_scale
        elif self.growth_interval:
            good_steps = where(self._overflowed, 0, self._good_steps + 1)
            grows = good_steps >= self.growth_interval
            scale = self._scale * where(
                self._overflowed, self.backoff_factor, where(grows, self.growth_factor, 1.0)
            )
            self._scale.set_value(minimum(maximum(scale, _LEAST_SCALE), _MOST_SCALE))
            self._good_steps.set_value(where(grows, 0, good_steps))
        self._overflowed &= False

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good steps, as plain numbers."""
        return {
            "scale_factor": self.scale_factor,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": int(self._good_steps),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave. Nothing changes if this raises."""
        settings = ("growth_factor", "backoff_factor", "growth_interval")
        check_keys("a GradScaler's", state, "scale_factor", *settings, "_growth_tracker")
        scale, good_steps = _checked_scale(state["scale_factor"]), int(state["_growth_tracker"])
        self._configure(*(state[name] for name in settings))
        self._scale.set_value(scale)
        self._good_steps.set_value(good_steps)
        self._overflowed.set_value(False)
