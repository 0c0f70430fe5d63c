"""Products and convolutions, which in MegEngine take modes, and operands of mixed dtypes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ... import Tensor
from ... import functional as F
from ...engine.conversion import promote
from ...engine.observers import observers
from ...engine.ops.arguments import as_choice
from ...kernels.dtypes import FLOATS

# Each asks for what tilegrad always does: to correlate, and to sum in float32.
_MODES = {"conv_mode": ("cross_correlation",), "compute_mode": ("default", "float32")}
BOTH_MODES = tuple(_MODES)


def without_modes(
    op: str, place: int, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Checks and drops the modes, which come by keyword, or as `names` from `place` on."""
    for name, value in (dict(zip(names, args[place:], strict=False)) | kwargs).items():
        if name in _MODES:
            as_choice(op, name, value, _MODES[name])
    rest = {name: value for name, value in kwargs.items() if name not in _MODES}
    return args[:place] + args[place + len(names) :], rest


def _adapted(f: Any, *modes: str) -> Callable[..., Tensor]:
    place = len(inspect.signature(f).parameters)

    @functools.wraps(f)
    def product(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = without_modes(f.__name__, place, modes, args, kwargs)
        dtypes = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor)}
        if len(dtypes) < 2 or not dtypes & FLOATS:
            return f(*args, **kwargs)
        common = promote(*dtypes)
        kept = {common} if observers.autocast is None else FLOATS  # which autocast converts

        def promoted(x: Any) -> Any:
            return x.astype(common) if isinstance(x, Tensor) and x.dtype not in kept else x

        return f(*map(promoted, args), **{name: promoted(x) for name, x in kwargs.items()})

    return product


PRODUCTS = {
    f.__name__: _adapted(f, *modes)
    for modes, functions in {
        BOTH_MODES: (F.conv1d, F.conv2d, F.conv_transpose2d),
        ("conv_mode",): (F.conv3d, F.conv_transpose3d, F.local_conv2d),
        ("compute_mode",): (F.linear, F.matmul),
    }.items()
    for f in functions
}
