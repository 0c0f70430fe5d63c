"""MegEngine's `Module`."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from ... import Tensor, nn
from .flat_weights import unflattened


class _Members(list[Any]):
    """A list that also takes `next`, as MegEngine's generators do."""

    @functools.cached_property
    def _remaining(self) -> Iterator[Any]:
        return iter(self.copy())

    def __next__(self) -> Any:
        return next(self._remaining)


class Module(nn.Module):
    """tilegrad's, but a plain tensor may take a parameter's place, as meta-learning needs."""

    _saves_flat = False  # a norm's tensors have one axis in the state, whatever their shape

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def parameters(self, recursive: bool = True, requires_grad: bool | None = None) -> list[Any]:
        found = super().parameters(recursive)
        return _Members(p for p in found if requires_grad in (None, p.requires_grad))

    def named_parameters(self, prefix: str | None = None, recursive: bool = True) -> list[Any]:
        return _Members(super().named_parameters(prefix, recursive))

    def named_tensors(self, prefix: str | None = None, recursive: bool = True) -> list[Any]:
        """The parameters and the buffers."""
        return _Members(self._named(prefix, recursive, lambda x: isinstance(x, Tensor)))

    def tensors(self, recursive: bool = True) -> list[Any]:
        return _Members(x for _, x in self.named_tensors(None, recursive))

    def disable_quantize(self, value: bool = True) -> None:
        """Has no effect, since nothing is quantized."""

    def train(self, mode: bool = True, recursive: bool = True) -> Self:
        self.training = mode
        return super().train(mode) if recursive else self

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        """Also takes a function of a key and its tensor, which gives the value or None.

        Recurrent layers and attention also take the one flat weight that MegEngine saves.
        """
        if callable(state_dict) and not isinstance(state_dict, nn.Module):
            state_dict = {key: state_dict(key, x) for key, x in self._state().items()}
        if isinstance(state_dict, Mapping):
            state_dict = unflattened(self, state_dict)
        return super().load_state_dict(state_dict, strict)

    def state_dict(self, keep_var: bool = False, *, prefix: str = "") -> dict[str, Any]:
        state = super().state_dict(keep_var)
        for key, _, owner in () if keep_var else self._walk():
            if key in state and getattr(owner, "_saves_flat", False):
                state[key] = state[key].reshape(-1)
        return {prefix + key: x for key, x in state.items()}
