"""The module that stands for one of PyTorch's."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, Self

import numpy as np

from ...engine.caller import warn_user
from ...engine.device import get_device
from ...engine.nested import leaves, map_leaves
from ...engine.tensor import Tensor
from ...nn import Module
from .outputs import StateArray
from .program import Program
from .source import Source


class Converted(Module):
    """Has a PyTorch module's members under their names, and runs its `forward` on our kernels."""

    _source: Source

    def __init__(self, skeleton: Any) -> None:
        super().__init__()
        vars(self).update(training=skeleton.training, _source=Source(skeleton))

    def _prepare(self, args: Any, kwargs: Any) -> tuple[Program, list[Tensor], list[Tensor]]:
        """The program for a call, with the state and the inputs that it runs on."""
        state = self._source.state_of(self)
        ours = state or [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        device = ours[0].device if ours else get_device()

        def as_tensor(x: Any) -> Any:
            is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, Tensor)
            return Tensor(x, device=device) if is_foreign else x

        arguments = map_leaves(as_tensor, (args, dict(sorted(kwargs.items()))))
        inputs = [x for x in leaves(arguments) if isinstance(x, Tensor)]
        return self._source.program(self, state, arguments, device), state, inputs

    def forward(self, *args: Any, _steps: Any = None, **kwargs: Any) -> Any:
        if _steps is not None:  # this call is a part of an outer module's program
            return _steps(args)
        program, state, inputs = self._prepare(args, kwargs)
        return program.run(self, state, inputs)

    def train(self, mode: bool = True) -> Self:
        """Follows the PyTorch class's own `train`, which may freeze some layers."""
        from .omissions import followed_train  # it imports torch

        skeleton = self._source.skeleton
        flags = [(key, p, p.requires_grad) for key, p in skeleton.named_parameters()]
        is_followed = followed_train(skeleton, bool(mode))
        if not is_followed:
            warn_user(
                f"from_torch: a train() in {self._kind()} computes with the weights, which the "
                "converted model does not: only its modes are switched"
            )
        for key, part in skeleton.named_modules():
            ours = attrgetter(key)(self) if key else self
            ours.training = part.training if is_followed else bool(mode)
        for key, p, before in flags:
            if p.requires_grad != before:
                attrgetter(key)(self).requires_grad = p.requires_grad
        return self

    def state_dict(self, keep_var: bool = False) -> dict[str, Any]:
        state = super().state_dict(keep_var)
        return {
            key: x.view(StateArray) if isinstance(x, np.ndarray) else x for key, x in state.items()
        }

    def __setattr__(self, name: str, value: Any) -> None:
        """The graph reads the mode and the tensors from here, and all else from the skeleton."""
        is_read = name == "training" or (
            isinstance(vars(self).get(name), Tensor) and isinstance(value, Tensor)
        )
        if not is_read and self._source.has(name):
            raise AttributeError(
                f"{self._kind()}.{name} is a part of a captured graph, and cannot be replaced: "
                "change the PyTorch module before from_torch, or build a Module around this one"
            )
        super().__setattr__(name, value)

    def __getitem__(self, key: int | slice | str) -> Any:
        """A member of what was a Sequential, a ModuleList or a ModuleDict."""
        skeleton = self._source.skeleton
        members = {name: getattr(self, name) for name in skeleton._modules or skeleton._parameters}
        return members[key] if isinstance(key, str) else list(members.values())[key]

    def __iter__(self) -> Iterator[Any]:
        skeleton = self._source.skeleton
        return iter(skeleton if hasattr(skeleton, "keys") else self[:])

    def __len__(self) -> int:
        return len(self._source.skeleton)

    def __bool__(self) -> bool:
        return True

    def _attributes(self) -> list[tuple[str, Any]]:
        return list(vars(self).items())  # in PyTorch's order

    def _kind(self) -> str:
        return type(self._source.skeleton).__name__
