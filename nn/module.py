"""`Module`, the base of every layer and network."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from ..engine.autodiff.tape import no_grad
from ..engine.caller import warn_user
from ..engine.conversion import as_dtype
from ..engine.device import DeviceLike, get_device
from ..engine.mutation import relocate, version, will_set
from ..engine.observers import observers
from ..engine.ops.hooks import Handle, with_handle
from ..engine.state import fitted
from ..engine.tensor import Parameter, Tensor
from ..kernels.dtypes import FLOATS
from .hooks import Hooks, call_with_hooks

# The modules whose `train` is under way, since a child may refer back to its parent.
_switching: ContextVar[tuple[Module, ...]] = ContextVar("switching", default=())

_DEEPEST = 300  # of modules in modules, or of lists in an attribute, since calls recurse as deep

_FROM_TORCH = {
    "torch.nn.parameter.Parameter": "tilegrad.Parameter(value)",
    "torch.nn.modules.module.Module": "tilegrad.from_torch(module, example_inputs)",
}


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _check_depth(key: str, above: tuple[Any, ...]) -> None:
    if len(above) > _DEEPEST:
        raise ValueError(f"the member {key:.60} is nested too deeply: the limit is {_DEEPEST}")


def _members(name: str, value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and modules in an attribute, looking into lists, tuples and dicts."""
    if isinstance(value, Tensor | Module):
        yield name, value
    elif isinstance(value, list | tuple | dict) and id(value) not in within:
        _check_depth(name, within)
        items = sorted(value.items(), key=_by_name) if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            yield from _members(f"{name}.{key}", item, (*within, id(value)))


def _by_name(item: tuple[Any, Any]) -> str:
    return str(item[0])


def _warn_if_from_torch(owner: Module, name: str, value: Any) -> None:
    """PyTorch's parameters and modules are no members of ours, so nothing would train them."""
    items = value.values() if isinstance(value, dict) else value
    for kind in set(map(type, items if isinstance(value, list | tuple | dict) else [value])):
        bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
        for theirs in bases & _FROM_TORCH.keys():
            warn_user(
                f"{type(owner).__name__}.{name} holds a torch {kind.__name__}, which is neither "
                f"trained nor saved. Write {_FROM_TORCH[theirs]}"
            )


class Module:
    """A network or a part of one. Subclasses set their layers as attributes and define `forward`.

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.hidden = nn.Linear(784, 100)
                self.out = nn.Linear(100, 10)

            def forward(self, x):
                return self.out(F.relu(self.hidden(x)))

    Parameters and modules are found in attributes, and in lists, tuples and dicts there. Any other
    tensor is a buffer. Members go in the order of their sorted names.

    A module that defines `bprop(self, *inputs, out, dout)` replaces its whole backward: that method
    returns a gradient for each input, and the module's parameters get none.
    """

    training = True
    name: str | None = None
    _transient: frozenset[str] = frozenset()  # buffers that are kept out of the state
    _hooks: Hooks | None = None

    def __init__(self, name: str | None = None) -> None:
        vars(self).setdefault("training", True)  # or the first `train()` would look like a change
        if name is not None:
            self.name = name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What the module computes. Call the module itself, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if observers.recorder is not None:
            observers.recorder.watch(self)
        if self._hooks is None and not hasattr(self, "bprop"):
            return self.forward(*args, **kwargs)
        return call_with_hooks(self, self._hooks or Hooks(), args, kwargs)

    def _add_guards(self, guards: Any, name: str) -> None:
        """Tells a static trace what it depends on."""
        guards.module(self, name, versioned=type(self).__setattr__ is Module.__setattr__)

    def __setattr__(self, name: str, value: Any) -> None:
        replaced = vars(self).get(name)
        if isinstance(replaced, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a {type(value).__name__} in its "
                f"place would not be trained: use {name}.set_value(value) or a new Parameter"
            )
        _warn_if_from_torch(self, name, value)
        if name in vars(self):  # such as a hidden state, whose new value may never be computed
            will_set(vars(self), name)
        super().__setattr__(name, value)
        if replaced is not value or value is None:
            version.bump()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        version.bump()

    def register_buffer(self, name: str, tensor: Tensor, persistent: bool = True) -> None:
        """Sets a tensor that is not trained. With `persistent=False` it is not saved either."""
        setattr(self, name, tensor)
        self._transient = self._transient - {name} if persistent else self._transient | {name}

    # Hooks

    def _register(self, kind: str, hook: Callable[..., Any]) -> Handle:
        handle, hooks = Handle(hook), self._hooks or Hooks()
        self._hooks = hooks._replace(**{kind: with_handle(getattr(hooks, kind), handle)})
        return handle

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Handle:
        """Calls `hook(module, inputs)` before `forward`. A result replaces the inputs."""
        return self._register("before", hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Calls `hook(module, inputs, outputs)` after `forward`. A result replaces the outputs."""
        return self._register("after", hook)

    def register_backward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Calls `hook(module, grads_of_inputs, grads_of_outputs)` in backward, once for each call.

        Both are tuples, with None where there is no gradient. A result replaces this call's share
        of the inputs' gradients.
        """
        return self._register("backward", hook)

    # Members

    def _attributes(self) -> list[tuple[str, Any]]:
        return sorted(vars(self).items(), key=_by_name)

    def _own(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._attributes():
            yield from _members(name, value)

    def _walk(
        self, prefix: str = "", above: tuple[Module, ...] = ()
    ) -> Iterator[tuple[str, Any, Module]]:
        """Every member at any depth, with its key and its owner. A shared one is repeated."""
        _check_depth(prefix, above)
        above = (*above, self)
        for name, member in self._own():
            if not any(member is module for module in above):
                yield prefix + name, member, self
                if isinstance(member, Module):
                    yield from member._walk(f"{prefix}{name}.", above)

    def _named(
        self, prefix: str | None, recursive: bool, wanted: Callable[[Any], bool]
    ) -> list[tuple[str, Any]]:
        found: dict[int, tuple[str, Any]] = {}
        for key, member, owner in self._walk(f"{prefix}." if prefix else ""):
            if wanted(member) and (recursive or owner is self):
                found.setdefault(id(member), (key, member))
        return list(found.values())

    def named_parameters(
        self, prefix: str | None = None, recursive: bool = True
    ) -> list[tuple[str, Parameter]]:
        """The parameters with their keys, each once."""
        return self._named(prefix, recursive, lambda x: isinstance(x, Parameter))

    def named_buffers(
        self, prefix: str | None = None, recursive: bool = True
    ) -> list[tuple[str, Tensor]]:
        """The tensors that are not parameters, with their keys."""
        return self._named(prefix, recursive, lambda x: not isinstance(x, Parameter | Module))

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly below this one, with their keys."""
        return self._named(None, False, lambda x: isinstance(x, Module))

    def named_modules(self, prefix: str | None = None) -> list[tuple[str, Module]]:
        """This module and all those below it."""
        return [(prefix or "", self), *self._named(prefix, True, lambda x: isinstance(x, Module))]

    def parameters(self, recursive: bool = True) -> list[Parameter]:
        """The parameters, each once. With `recursive=False`, only this module's own."""
        return [member for _, member in self.named_parameters(None, recursive)]

    def buffers(self, recursive: bool = True) -> list[Tensor]:
        """The tensors that are not parameters."""
        return [member for _, member in self.named_buffers(None, recursive)]

    def children(self) -> list[Module]:
        """The modules directly below this one."""
        return [member for _, member in self.named_children()]

    def modules(self) -> list[Module]:
        """This module and all those below it."""
        return [member for _, member in self.named_modules()]

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Calls `fn` on this module and on all those below it."""
        for module in self.modules():
            fn(module)
        return self

    def train(self, mode: bool = True) -> Self:
        """Puts this module and those below it in training mode, or out of it."""
        self.training = mode
        above: tuple[Module, ...] = (*_switching.get(), self)
        token = _switching.set(above)
        try:
            for child in self.children():
                if not any(child is module for module in above):
                    child.train(mode)
        finally:
            _switching.reset(token)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        self.train(False)
        return self

    def to(self, device: DeviceLike) -> Self:
        """Moves the parameters, their gradients and the buffers. Make optimizers afterwards."""
        device = get_device(device)
        return self._convert(lambda x: x if x.device is device else x.to(device))

    def astype(self, dtype: Any) -> Self:
        """Casts the float parameters, their gradients and the float buffers to a float dtype."""
        dtype = as_dtype(dtype)
        if dtype not in FLOATS:
            raise TypeError(f"{type(self).__name__}.astype: needs a float dtype, got {dtype}")
        return self._convert(lambda x: x.astype(dtype) if x.dtype in FLOATS - {dtype} else x)

    @no_grad()
    def _convert(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """The tensors stay the same objects, so they stay tied and attached."""
        for x in [*self.parameters(), *self.buffers()]:
            if (converted := convert(x)) is not x:
                relocate(x, converted)
            x.grad = None if x.grad is None else convert(x.grad)
        return self

    # State

    def _state(self) -> dict[str, Tensor]:
        return {
            key: member
            for key, member, owner in self._walk()
            if isinstance(member, Tensor) and key.rpartition(".")[2] not in owner._transient
        }

    def state_dict(self, keep_var: bool = False) -> dict[str, Any]:
        """The parameters and buffers by key: read-only arrays, or tensors with `keep_var`."""
        if keep_var:
            return self._state()
        arrays: dict[str, np.ndarray] = {key: x.numpy() for key, x in self._state().items()}
        for array in arrays.values():
            array.flags.writeable = False
        return arrays

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Sets the parameters and buffers, and returns (missing keys, unexpected keys).

        A value of None counts as missing. With `strict`, either kind of key is an error. Nothing
        changes if this raises.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                "load_state_dict: needs a dict, as tilegrad.load(path) and state_dict() give, "
                f"got {type(state_dict).__name__}"
            )
        own = self._state()
        given = {str(key): value for key, value in state_dict.items() if value is not None}
        found = {id(x) for key, x in own.items() if key in given}  # files hold a tied tensor once
        missing = [key for key, x in own.items() if id(x) not in found]
        unexpected = [
            key for key in given if key not in own and not key.endswith("num_batches_tracked")
        ]
        if strict and (missing or unexpected):
            kinds = {"missing": missing, "unexpected": unexpected}
            listed = "; ".join(
                f"{kind} keys: {', '.join(keys)}" for kind, keys in kinds.items() if keys
            )
            raise KeyError(f"load_state_dict: {listed}")
        values = [(x, fitted(key, given[key], x)) for key, x in own.items() if key in given]
        for tensor, value in values:
            tensor.set_value(value)
        return IncompatibleKeys(missing, unexpected)

    def _kind(self) -> str:
        """What `repr` and messages call it."""
        return type(self).__name__

    def _settings(self) -> str:
        """What `repr` shows between the brackets."""
        return ""

    def _shown_children(self) -> list[tuple[str, Module]]:
        return self.named_children()

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        children = [
            f"({name}): {child!r}".replace("\n", "\n  ") for name, child in self._shown_children()
        ]
        inside = "".join(f"\n  {line}" for line in children) + "\n" * bool(children)
        return f"{self._kind()}({self._settings()}{inside})"
