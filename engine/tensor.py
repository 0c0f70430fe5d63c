"""Tensors: values that live on a device."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..kernels.dtypes import DType
from ..kernels.layout import Ints, Layout, Shape
from . import mutation
from .caller import warn_user
from .conversion import as_array
from .device import DeviceLike, get_device
from .device.base import NOT_RUN, Device, Storage
from .mutation import new_key, version
from .observers import observers

if TYPE_CHECKING:
    from . import ops
    from .ops import pointwise
    from .ops.hooks import Handle

Axes = int | tuple[int, ...] | list[int] | None

_new = object.__new__
TRACKING = "gradients are for attached tensors, so write gm.attach(x), with gm a GradManager"
NOT_OPERANDS: set[type] = {type(None), str}  # operators leave these to the other side


def bind_ops(module: Any) -> None:
    """Gives the methods below their ops, which are themselves written in terms of tensors."""
    globals().update(ops=module, pointwise=module.pointwise)


def _operator(name: str, *, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    is_pointwise = name != "matmul"

    def method(self: Tensor, other: Any) -> Any:
        if type(other) in NOT_OPERANDS:
            return NotImplemented
        operate = getattr(pointwise if is_pointwise else ops, name)
        return operate(other, self) if swapped else operate(self, other)

    return method


def _in_place(operate: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if self._is_data:
            mutation.warn_if_lost(self, whole=True)
        ops.assign(self, operate(self, other))
        return self

    return method


class Tensor:
    """An array on a device.

    A tensor is a value: no view, `detach()` or `numpy()` result shows a later write to it.
    float64 data becomes float32 and int64 data int32, unless `dtype` says otherwise.
    `no_cache` has no effect, since no constant is cached.

        x = Tensor([[1.0, 2.0], [3.0, 4.0]])
        (x @ x.T).sum().item()
    """

    __slots__ = ("__dict__", "__weakref__", "_born", "_key", "_layout", "_offset", "_storage")
    _storage: Storage
    _offset: int  # in bytes
    _layout: Layout
    _born: int  # its first key, by which a trace tells its own tensors from older ones
    _key: int  # names the present value to the tapes; a write brings a new one

    _pinned = False  # whether it is state, which keeps its address and strides for life
    _loose = False  # whether it is state only until it gets another shape or dtype
    _is_data = False  # whether `.data` gave it
    _has_warned = False  # that a write to it is lost
    _hooks: tuple[Handle, ...] = ()
    _attached = False  # whether anything has been set up to give it a gradient
    _requires_grad: Any = None
    grad: Any = property(
        partial(mutation.get_attribute, "_grad"), partial(mutation.set_attribute, "_grad"), doc=""
    )
    name: str | None = None

    __array_priority__ = 1000  # `array + tensor` is ours to compute

    def __init__(
        self,
        data: Any,
        dtype: Any = None,
        device: DeviceLike = None,
        name: str | None = None,
        *,
        no_cache: bool = False,
    ) -> None:
        self._born = self._key = new_key()
        if isinstance(data, Tensor):
            source = data.detach()
            source = source if dtype is None else source.astype(dtype)
            mutation.move(self, source if device is None else source.to(device))
        else:
            array = as_array(data, dtype)
            self._storage, self._offset = get_device(device).upload(array), 0
            self._layout = Layout.dense(array.shape, array.dtype)
            if observers.tracer is not None:
                observers.tracer.note_upload(self._storage)
        if name is not None:
            self.name = name

    def _snapshot(self) -> Tensor:
        """The present value, which the tapes take for this tensor, safe from later writes."""
        snapshot = self.detach()
        snapshot._key = self._key
        return snapshot

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """For each axis, the elements in memory from one index to the next."""
        return self._layout.strides

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def device(self) -> Device:
        return self._storage.device

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def data(self) -> Tensor:
        """The same as `detach()`. A write to it warns, since it would not reach this tensor."""
        data = self.detach()
        data._is_data = True
        return data

    @data.setter
    def data(self, value: Any) -> None:
        raise AttributeError("a tensor's data cannot be set: use x.set_value(value)")

    @property
    def requires_grad(self) -> Any:
        """Whether a Parameter is trained. Any other tensor gets gradients by being attached."""
        if self._requires_grad is None:
            raise AttributeError(f"a {type(self).__name__} has no requires_grad: {TRACKING}")
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: Any) -> None:
        is_plain = type(self)._requires_grad is None and not self._attached
        if value is True and is_plain and self._requires_grad is not True:
            warn_user(f"requires_grad = True does nothing on a plain Tensor: {TRACKING}")
        self._requires_grad = value
        version.bump()

    # Reading

    def numpy(self) -> np.ndarray:
        """A row-major copy on the host. It waits for the device."""
        source = self if self._layout.is_dense else ops.copy(self.detach())
        storage, offset = readable(source)
        order = source._layout.order
        out = np.empty([self.shape[axis] for axis in order], self.dtype)
        self.device.download(storage, offset, out)
        places = [order.index(axis) for axis in range(self.ndim)]
        return np.asarray(out.transpose(places), order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return ops.to_dlpack(self, **kwargs)

    def __dlpack_device__(self) -> tuple[int, int]:
        return ops.dlpack_device(self)

    def item(self, *args: Any) -> Any:
        """The only element, or the one at this index, as a Python number."""
        if not args and self.size != 1:
            raise ValueError(f"a tensor of shape {self.shape} is not one number")
        return self.numpy().item(*args)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.size != 1:
            raise TypeError(f"a {self.dtype} tensor of shape {self.shape} is not an integer")
        return int(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        start = f"{type(self).__name__}("
        values = np.array2string(self.numpy(), prefix=start, separator=", ", precision=4)
        return f"{start}{values}, dtype={self.dtype}, device={self.device})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    # Writing

    def set_value(self, value: Any) -> None:
        """Replaces what this tensor holds. The value is cast to this tensor's dtype."""
        mutation.warn_if_lost(self, whole=True)
        ops.assign(self, ops.as_tensor(value, self.dtype, self.device))

    def __setitem__(self, index: Any, value: Any) -> None:
        is_all = type(index) is slice and index.start is index.stop is index.step is None
        mutation.warn_if_lost(self, whole=is_all or index is ...)
        ops.set_item(self, index, value)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Handle:
        """Calls `hook(grad)` with this tensor's whole gradient. A result replaces the gradient.

        On an attached tensor it lasts across recordings, until the handle's `remove()`.
        """
        return ops.register_hook(self, hook)

    # Copies

    def detach(self) -> Tensor:
        """The same value, through which no gradient flows."""
        if observers.recorder is not None:
            observers.recorder.note_use(self)
        return wrap(self._storage, self._offset, self._layout)

    def astype(self, dtype: Any) -> Tensor:
        return ops.astype(self, dtype)

    def to(self, device: DeviceLike) -> Tensor:
        return ops.copy(self, get_device(device))

    def _attributes(self) -> dict[str, Any]:
        """What a copy takes along. Hooks and managers stay with the original."""
        left = "_hooks", "_attached", "_is_data", "_has_warned"
        return {name: value for name, value in vars(self).items() if name not in left}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin._born = twin._key = new_key()
        mutation.move(twin, self)
        vars(twin).update(self._attributes(), _pinned=False)
        if self._pinned:
            mutation.make_state(twin)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        order = self._layout.order
        return self.numpy().transpose(order), order, self.device, self._attributes()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        values, order, device, attributes = state
        Tensor.__init__(self, values, values.dtype, device)
        shape = tuple(values.shape[order.index(axis)] for axis in range(values.ndim))
        self._layout = Layout.dense(shape, self.dtype, order)
        vars(self).update(attributes, _pinned=False)
        if "requires_grad" in attributes:  # as earlier releases pickled it
            self._requires_grad = vars(self).pop("requires_grad")
        if attributes.get("_pinned"):
            mutation.make_state(self)

    # Views

    def __getitem__(self, index: Any) -> Tensor:
        return ops.get_item(self, index)

    def reshape(self, *args: Any) -> Tensor:
        """Takes a shape, or its sizes one by one. One of them may be -1."""
        return ops.reshape(self, args[0] if len(args) == 1 else args)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Tensor:
        return ops.flatten(self, start_axis, end_axis)

    def transpose(self, *args: Any) -> Tensor:
        """Takes a whole permutation of the axes, or nothing to reverse them."""
        return ops.transpose(self, args[0] if len(args) == 1 else args or range(self.ndim)[::-1])

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return ops.swapaxes(self, axis1, axis2)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        """With the last two axes swapped."""
        return self.swapaxes(-1, -2)

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ops.sum(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ops.mean(self, axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ops.var(self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ops.prod(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ops.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ops.min(self, axis, keepdims)

    # Operators

    def __neg__(self) -> Tensor:
        return pointwise.neg(self)

    def __pos__(self) -> Tensor:
        return ops.alias(self)

    def __abs__(self) -> Tensor:
        return pointwise.abs(self)

    def __invert__(self) -> Tensor:
        return pointwise.logical_not(self)

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", swapped=True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __xor__ = __rxor__ = _operator("logical_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __imatmul__ = _in_place(operator.mul), _in_place(operator.matmul)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ipow__ = _in_place(operator.mod), _in_place(operator.pow)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)


class Parameter(Tensor):
    """A tensor that a module trains. Its shape, dtype and place in memory never change.

    Setting `requires_grad = False` freezes it: managers and optimizers then pass it over.
    """

    __slots__ = ()
    _requires_grad = True

    def __init__(
        self,
        data: Any,
        dtype: Any = None,
        device: DeviceLike = None,
        name: str | None = None,
        *,
        requires_grad: bool = True,
        no_cache: bool = False,
    ) -> None:
        super().__init__(data, dtype, device, name)
        if not requires_grad:
            self._requires_grad = False
        mutation.make_state(self)


def is_attached(x: Tensor) -> bool:
    return x._attached


def note_attached(x: Tensor) -> None:
    x._attached = True


def hooks_on(x: Tensor) -> tuple[Handle, ...]:
    return x._hooks


def set_hooks(x: Tensor, hooks: tuple[Handle, ...]) -> None:
    x._hooks = hooks
    version.bump()


def layout_of(x: Tensor) -> Layout:
    return x._layout


def key_of(x: Tensor) -> int:
    """What tapes know its present value by."""
    return x._key


def memory_of(x: Tensor) -> tuple[Storage, int]:
    """The storage, and the offset in bytes. To hold the storage is to be an alias of `x`."""
    return x._storage, x._offset


def readable(x: Tensor, is_size: bool = False) -> tuple[Storage, int]:
    """`memory_of`, once the host may read it. In a trace this is a graph break.

    A symbolic trace allows one only if the value `is_size` of a result.
    """
    if observers.tracer is not None:
        observers.tracer.before_read(x, is_size)
    if x._storage.slot is not None:
        raise RuntimeError(NOT_RUN)
    return x._storage, x._offset


def laid_out(array: np.ndarray, order: Ints, device: DeviceLike = None) -> Tensor:
    """A tensor whose axes lie in memory in this order, outermost first."""
    x = Tensor(array.transpose(order), array.dtype, device)
    x._layout = Layout.dense(array.shape, x.dtype, order)
    return x


def wrap(storage: Storage, offset: int, layout: Layout) -> Tensor:
    """A tensor over existing memory."""
    tensor = _new(Tensor)
    tensor._storage = storage
    tensor._offset = offset
    tensor._layout = layout
    tensor._born = tensor._key = key = new_key()
    if storage.is_state:
        version.stamp = key
    return tensor
