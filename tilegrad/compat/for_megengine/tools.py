"""What MegEngine's programs use around their training: files, the hub, ranks and tests."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ... import Tensor, checkpoint, distributed


class Server(distributed.Server):
    """tilegrad's, with MegEngine's name for the port."""

    @property
    def py_server_port(self) -> int:
        return self.port


def save(obj: Any, f: Any, pickle_module: Any = None, pickle_protocol: int | None = None) -> None:
    """tilegrad's, whose files are no pickles, so the last two arguments change nothing."""
    checkpoint.save(obj, f)


def load(f: Any, map_location: Any = None, pickle_module: Any = None) -> Any:
    """tilegrad's, which runs no code from a file, and so never uses `pickle_module`."""
    return checkpoint.load(f, map_location)


def switch_dtr() -> None:
    """Has no effect on results or memory. `tilegrad.autodiff.checkpoint` recomputes."""


def assertTensorClose(
    v0: Any, v1: Any, *, max_err: float = 1e-6, allow_special_values: bool = False, name: Any = None
) -> None:
    """Raises unless the shapes are equal and |v0 - v1| <= max_err * max(1, min(|v0|, |v1|))."""
    a, b = np.asarray(v0, np.float64), np.asarray(v1, np.float64)
    label = f"{name}: " if name else ""
    if a.shape != b.shape:
        raise AssertionError(f"{label}the shapes differ: {a.shape} and {b.shape}")
    with np.errstate(invalid="ignore"):
        close = abs(a - b) <= max_err * np.maximum(1, np.minimum(abs(a), abs(b)))
    if allow_special_values:
        close = close | (a == b) | (np.isnan(a) & np.isnan(b))
    if not close.all():
        raise AssertionError(f"{label}{a[~close][0]} is not within {max_err} of {b[~close][0]}")


def isscalar(x: Any) -> bool:
    """Whether `x` is a number or a tensor of shape ()."""
    return not x.ndim if isinstance(x, Tensor) else np.isscalar(x)


def set_symbolic_shape(option: bool) -> bool:
    """Has no effect: a shape is always a tuple of integers, and a trace follows its changes."""
    return False


def pretrained(url: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function that builds a model. Nothing is ever downloaded."""

    def decorate(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def built(pretrained: bool = False, **kwargs: Any) -> Any:
            if pretrained:
                raise NotImplementedError(
                    f"pretrained=True is not supported by tilegrad: download {url}, and pass "
                    "megengine.load(path) to load_state_dict"
                )
            return build(**kwargs)

        return built

    return decorate
