"""The programs that have been captured of one PyTorch module, and when another is needed."""

import contextlib
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Self

from ...engine.device.base import Device
from ...engine.jit.static.probes import is_plain
from ...engine.jit.tracer import untraced
from ...engine.nested import leaves
from ...engine.tensor import Tensor
from ...kernels.layout import Ints
from .program import Program

_MOST_PROGRAMS = 1024
_FORM = attrgetter("_layout.shape", "_layout.dtype")
_CAPTURING = threading.RLock()  # it changes skeletons, and parts of torch, for a while


def _outline(nest: Any) -> Any:
    """All of the arguments but the tensors' values and sizes, as a key."""
    if isinstance(nest, Tensor):
        return nest.ndim, nest.dtype
    if isinstance(nest, tuple | list):
        return type(nest), *map(_outline, nest)
    if isinstance(nest, dict):
        return dict, *((key, _outline(x)) for key, x in nest.items())
    if not is_plain(nest):
        raise TypeError(
            "a model from PyTorch takes tensors, numbers, strings and None, bare or in tuples, "
            f"lists and dicts, got a {type(nest).__name__}"
        )
    return type(nest), repr(nest)


def _varying_axes(shapes: Sequence[Ints]) -> list[int]:
    by_axis = enumerate(zip(*shapes, strict=True))
    return [axis for axis, sizes in by_axis if sizes[0] > 1 and len(set(sizes)) > 1]


class Source:
    """Holds a module's skeleton: a copy with no weights, of which torch can describe `forward`.

    Copies of a converted model share it, since it refers to their members only by key.
    """

    def __init__(self, skeleton: Any) -> None:
        self.skeleton = skeleton
        self._programs: dict[Any, dict[tuple[Ints, ...], Program]] = {}
        self._is_indexed = False

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.skeleton,)

    def _add_guards(self, guards: Any, name: str) -> None:
        """A static trace depends on the model's members, and on nothing here."""

    def has(self, name: str) -> bool:
        """Whether the PyTorch module holds a member or a setting under this name."""
        skeleton = self.skeleton
        holders = vars(skeleton), skeleton._parameters, skeleton._buffers, skeleton._modules
        return any(name in holder for holder in holders)

    def _find_members(self) -> None:
        skeleton, every = self.skeleton, {"remove_duplicate": False}
        tensors = *skeleton.named_parameters(**every), *skeleton.named_buffers(**every)
        self._modules = [key for key, _ in skeleton.named_modules(**every)]
        self._modes = [attrgetter(f"{key}.training".lstrip(".")) for key in self._modules]
        self._state = [attrgetter(key) for key, _ in tensors]
        firsts: dict[int, int] = {}
        places = [(firsts.setdefault(id(x), i), i) for i, (_, x) in enumerate(tensors)]
        self._ties = [(first, other) for first, other in places if first != other]
        self._keys = [key for key, _ in tensors]
        self._is_indexed = True

    def state_of(self, model: Any) -> list[Tensor]:
        if not self._is_indexed:
            self._find_members()
        state = [find(model) for find in self._state]
        for first, other in self._ties:
            if state[first] is not state[other]:
                raise ValueError(
                    f"{self._keys[first]} and {self._keys[other]} are tied in the captured graph: "
                    "replace both with one tensor, or untie them before from_torch"
                )
        return state

    def program(
        self, model: Any, state: Sequence[Tensor], arguments: Any, device: Device
    ) -> Program:
        """The one for these (args, kwargs), in the modes that the model's modules are in."""
        modes = tuple([find(model) for find in self._modes])
        shapes = tuple([x.shape for x in leaves(arguments) if isinstance(x, Tensor)])
        key = _outline(arguments), modes, tuple(map(_FORM, state)), device
        if (program := self._programs.get(key, {}).get(shapes)) is not None:
            return program
        with _CAPTURING, untraced():
            known = self._programs.get(key, {})
            program = next((p for p in set(known.values()) if p.fits and p.fits(shapes)), None)
            program = program or self._capture(state, modes, arguments, [shapes, *known], device)
            if sum(map(len, self._programs.values())) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs.setdefault(key, known)[shapes] = program
        return program

    def _capture(
        self,
        state: Sequence[Tensor],
        modes: Sequence[bool],
        arguments: Any,
        seen: Sequence[tuple[Ints, ...]],
        device: Device,
    ) -> Program:
        """Sizes that have varied are left open, so that one more capture serves for the rest."""
        from .capture import capture  # it imports torch

        tensors = dict(zip(self._keys, state, strict=True))
        given = self.skeleton, tensors, dict(zip(self._modules, modes, strict=True)), arguments
        varying = [_varying_axes(shapes) for shapes in zip(*seen, strict=True)]
        if any(varying):
            with contextlib.suppress(Exception):  # a real fault comes again with fixed sizes
                return capture(*given, varying, device)
        return capture(*given, [()] * len(varying), device)
