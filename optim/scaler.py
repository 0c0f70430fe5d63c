"""`GradScaler`, which keeps small gradients from vanishing in float16."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, Self

from ..engine.autodiff.manager import GradManager, Tensors, seeds
from ..engine.dispatch import apply
from ..engine.mutation import get_attribute, make_state, set_attribute
from ..engine.observers import observers
from ..engine.ops.copies import as_tensor
from ..engine.ops.gradients import gradient_norm, map_gradients, with_gradients
from ..engine.ops.loss_scale import ADJUST_SCALE, JUDGE_STEP
from ..engine.ops.pointwise import logical_or
from ..engine.state import check_keys
from ..engine.tensor import Tensor
from ..kernels.dtypes import float32
from ..kernels.gradients import scaled
from ..kernels.loss_scale import LEAST_SCALE, MOST_SCALE
from .optimizer import found_inf, set_found_inf

_SETTINGS = "growth_factor", "backoff_factor", "growth_interval"
_SCALE = "_grad_scale"  # on a tensor, while its gradient awaits `unscale`
_UNSCALED = "_is_unscaled"  # on a gradient. Dividing it again would silently shrink the step


def _checked_scale(scale: float) -> float:
    if not LEAST_SCALE <= scale <= MOST_SCALE:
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
        self._scale = make_state(Tensor(_checked_scale(init_scale)))
        self._good_steps = make_state(Tensor(0))
        self._overflowed = make_state(Tensor(False))  # since the last update
        # One `found_inf` for each set of tensors, by the id of its first: a GAN has two at a time.
        self._flags: dict[int, Tensor] = {}

    def _configure(self, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        if not (growth_factor >= 1 and 0 < backoff_factor <= 1 and growth_interval >= 0):
            raise ValueError(
                "GradScaler: needs growth_factor >= 1, 0 < backoff_factor <= 1 and growth_interval "
                f">= 0, got {growth_factor}, {backoff_factor} and {growth_interval}"
            )
        self.growth_factor, self.backoff_factor = float(growth_factor), float(backoff_factor)
        self.growth_interval = int(growth_interval)

    def _add_guards(self, guards: Any, name: str) -> None:
        guards.everything(self, name)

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
        if observers.recorder is not None:
            observers.recorder.watch(self)
        attached = gm.attached_tensors()
        earlier = with_gradients("backward", attached)
        ys, dys = seeds("backward", y, dy)
        # What earlier calls have left must be in the same units as what is about to be added.
        map_gradients([x for x in earlier if get_attribute(_SCALE, x) is None], scaled, self._scale)
        set_found_inf([x for x in attached if x.grad is None], None)
        try:
            gm.backward(ys, [dy * as_tensor(self._scale, float32, dy.device) for dy in dys])
        finally:  # an exception must not leave scaled gradients behind either
            for x in attached:
                set_attribute(_SCALE, x, None if x.grad is None else self._scale)
            if unscale_grad:
                self.unscale(attached)
        if unscale_grad and update_scale:
            self.update()

    def unscale(self, grad_tensors: Iterable[Tensor | None]) -> Self:
        """Divides these tensors' gradients by the scale, and decides whether they may be used."""
        owners = with_gradients("unscale", grad_tensors)
        if not owners:
            return self
        if any(hasattr(x.grad, _UNSCALED) for x in owners):
            raise RuntimeError(
                "unscale: these gradients have been unscaled already: backward does that itself, "
                "unless it gets unscale_grad=False"
            )
        for x in owners:
            set_attribute(_SCALE, x, None)
        device = self._scale.device
        if (skip := self._flags.get(id(owners[0]))) is None:
            skip = self._flags[id(owners[0])] = make_state(Tensor(False, device=device))
        # What was found in earlier shares of the same gradients still counts.
        earlier = [v for v in dict.fromkeys(map(found_inf, owners)) if v is not None]
        if any(flag is not skip for flag in earlier):
            skip.set_value(reduce(logical_or, earlier))
        largest = as_tensor(gradient_norm(owners, math.inf), float32, device)
        factor = apply(JUDGE_STEP, skip, self._overflowed, self._scale, largest, bool(earlier))
        map_gradients(owners, scaled, factor)
        set_found_inf(owners, skip)
        for x in owners:
            setattr(x.grad, _UNSCALED, True)
        return self

    def update(self, new_scale: float | None = None) -> None:
        """Adjusts the scale by what `unscale` has found since the last update, or sets it."""
        if new_scale is not None:
            self.scale_factor = new_scale
        if new_scale is None and self.growth_interval:
            settings = self.growth_factor, self.backoff_factor, self.growth_interval
            apply(ADJUST_SCALE, self._scale, self._good_steps, self._overflowed, *settings)
        else:
            self._overflowed &= False  # unlike set_value, it uploads nothing

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good steps, as plain numbers."""
        state = {name: getattr(self, name) for name in ("scale_factor", *_SETTINGS)}
        return state | {"_growth_tracker": int(self._good_steps)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores what `state_dict` gave. Nothing changes if this raises."""
        check_keys("a GradScaler's", state, "scale_factor", *_SETTINGS, "_growth_tracker")
        scale, good_steps = _checked_scale(state["scale_factor"]), int(state["_growth_tracker"])
        self._configure(*(state[name] for name in _SETTINGS))
        self._scale.set_value(scale)
        self._good_steps.set_value(good_steps)
        self._overflowed.set_value(False)
