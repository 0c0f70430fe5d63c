"""Finds what a PyTorch module does that its graph will not repeat, so that the user can be told."""

import inspect
import pickle
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

from ...engine.jit.static.probes import is_plain
from ...engine.nested import leaves

GRADIENT_HOOKS = (
    "hooks on gradients are not captured: give callbacks to GradManager.attach, or register "
    "backward hooks on the converted modules"
)

_TORCHS_OWN = vars(torch.nn.Module()).keys()
_FLAG: Any = torch.Tensor.requires_grad
_FLAG_FUNCTIONS = (_FLAG.__get__, _FLAG.__set__, torch.Tensor.requires_grad_)
_apply_function = inspect.getattr_static(torch.autograd.Function, "apply")


def has_gradient_hooks(module: Any) -> bool:
    kinds = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    members = (*module.modules(), *module.parameters())
    return any(getattr(member, kind, None) for member in members for kind in kinds)


def _outline(x: Any) -> Any:
    """Enough of a value to tell that it has changed. torch itself tells of a plain tensor."""
    if isinstance(x, list | dict | set | deque):
        return len(x)
    return repr(x) if is_plain(x) else None


def _attributes(module: Any) -> dict[tuple[Any, str], Any]:
    return {
        (part, name): _outline(x)
        for part in module.modules()
        for name, x in (vars(part) | part._buffers).items()
        if name not in _TORCHS_OWN
    }


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _Watching(torch.overrides.TorchFunctionMode):
    """Shows `see` each torch function, with the tensors and other values among its arguments."""

    def __init__(self, see: Callable[[Any, list[Any]], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._see(func, list(leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class _UsesWeights(Exception):
    pass


def followed_train(skeleton: Any, mode: bool) -> bool:
    """Runs the class's own `train`, unless that needs the weights, as one that merges LoRA does."""

    def see(func: Any, values: list[Any]) -> None:
        if func not in _FLAG_FUNCTIONS and any(isinstance(x, torch.nn.Parameter) for x in values):
            raise _UsesWeights

    try:
        with _Watching(see):
            skeleton.train(mode)
    except _UsesWeights:
        return False
    return True


@contextmanager
def noting_omissions(module: Any, own: Collection[int], omissions: set[str]) -> Iterator[None]:
    """For a call of the module's `forward`. Adds a message for each thing that the graph lacks.

    `own` has the ids of the module's parameters, from before torch put fakes in their places.
    """

    def see(func: Any, values: list[Any]) -> None:
        if func is torch.Tensor.register_hook:
            omissions.add(GRADIENT_HOOKS)
        for x in values:
            if type(x) is torch.nn.Parameter and id(x) not in own and x.requires_grad:
                omissions.add(
                    f"forward reaches a parameter of shape {tuple(x.shape)} through a closure or a "
                    "global, so it is a constant and is not trained: reach it through self"
                )

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if not function.__module__.startswith("torch."):
            omissions.add(
                f"{function.__name__}.backward is not captured, so the gradient is that of its "
                "forward: if they differ, make it a torch.library op and see register_torch_op"
            )
        return _apply_function.__get__(None, function)(*args, **kwargs)

    attributes, generators = _attributes(module), _generators()
    with mock.patch.object(torch.autograd.Function, "apply", classmethod(apply)), _Watching(see):
        yield
    for (part, name), outline in _attributes(module).items():
        if outline != attributes.get((part, name), outline):
            omissions.add(
                f"forward changes {type(part).__name__}.{name}, which the captured graph does not: "
                "if later calls depend on it, keep it in a buffer"
            )
    if _generators() != generators:
        omissions.add(
            "forward draws from Python's or NumPy's random numbers, and the captured graph keeps "
            "this one draw: use torch's"
        )
