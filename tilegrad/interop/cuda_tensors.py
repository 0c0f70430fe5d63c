"""Torch tensors that say they are on a GPU, and lie in the CPU's memory.

A storage is marked when it is made for "cuda", or from tensors that are marked. A move between the
two sides copies, as it does with a GPU, so a kernel that writes in place leaves the source alone.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import serialization
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from ..engine.device.base import open_scopes
from .cuda_autocast import cuda_autocast
from .cuda_queries import GPU, is_insider

_T = torch.Tensor
_PLACE = {_T.device.__get__: GPU, _T.is_cuda.__get__: True, _T.is_cpu.__get__: False}
_PLACE[_T.get_device] = 0
_EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, _T.new_empty, _T.new_empty_strided}
_MAY_SHARE = {_T.to, torch.as_tensor, torch.asarray}
_PRODUCTS = {torch.mm, torch.bmm, torch.addmm, torch.baddbmm}

# Repeated, it is a NaN in every float of 16 bits or more, and a very large integer.
_UNWRITTEN = 0x7FF5

# Storages whose address the program has asked for, and may have put in a table of pointers.
exposed: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _storage(x: Any) -> Any:
    try:
        return x.untyped_storage()
    except RuntimeError:  # it is sparse, or a wrapper of torch.func's
        return None


def _tensors(values: Any) -> Iterator[Any]:
    for x in values:
        if isinstance(x, _T):
            yield x
        elif isinstance(x, list | tuple) and any(isinstance(item, _T) for item in x[:8]):
            yield from _tensors(x)


def _names_gpu(device: Any) -> bool:
    return type(device) is int or str(device).startswith("cuda")


def _items(address: int, count: int, itemsize: int) -> np.ndarray:
    memory = (ctypes.c_char * (count * itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), f"u{itemsize}")


def _poison(x: Any) -> None:
    """A small integer may be anything, so there is no telling one that nothing wrote."""
    size, storage = x.element_size(), _storage(x)
    has_memory = storage is not None and storage.device.type == "cpu" and x.numel()
    if has_memory and size in ((2, 4, 8) if x.is_floating_point() else (4, 8)):
        _items(storage.data_ptr(), storage.nbytes() // 2, 2)[:] = _UNWRITTEN
        storage.poisoned_itemsize = size


def written_flags(x: Any, count: int) -> np.ndarray | None:
    """For `count` elements from a tensor's first, whether each has a value. None if all have."""
    size = x.element_size()
    if getattr(x.untyped_storage(), "poisoned_itemsize", 0) != size:
        return None
    unwritten = np.full(size // 2, _UNWRITTEN, "u2").view(f"u{size}")
    flags = _items(x.data_ptr(), count, size) != unwritten
    return None if flags.all() else flags


def _product_in(product: Any, *args: Any, out_dtype: Any, **kwargs: Any) -> Any:
    """torch has `out_dtype` only for CUDA. Widening the operands first loses nothing."""
    with torch.autocast("cpu", enabled=False):
        return product(*(x.to(out_dtype) for x in args), **kwargs)


class _CudaOnCpu(TorchFunctionMode):
    def __init__(self, in_backward: bool = False) -> None:
        super().__init__()
        self.in_backward = in_backward  # autograd makes gradients unseen, so they have no mark

    def is_on_gpu(self, x: Any) -> bool:
        return self.in_backward or hasattr(_storage(x), "stands_for_gpu")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller, kwargs = sys._getframe(1), dict(kwargs or {})
        module = caller.f_globals.get("__name__")
        if func in _PLACE and not is_insider(caller) and self.is_on_gpu(args[0]):
            return _PLACE[func]
        if func is _T.data_ptr and module and not is_insider(caller):  # Triton's binder has none
            storage = args[0].untyped_storage()
            exposed[id(storage)] = storage
        if func in _PLACE or func is _T.data_ptr or str(module).startswith("tilegrad.engine"):
            return func(*args, **kwargs)
        if func in (_T.pin_memory, _T.record_stream):
            return args[0] if func is _T.pin_memory else None
        if func in (_T.cuda, _T.cpu):
            kept = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
            func, args, kwargs = _T.to, (args[0], GPU if func is _T.cuda else "cpu"), kept
        if func in _PRODUCTS and "out_dtype" in kwargs:
            func = partial(_product_in, func)
        return self._run(func, list(args), kwargs)

    def _destination(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> bool | None:
        """Whether the call names the GPU, or None if it names no device. It gets the CPU."""
        if func is _T.to and args[1:] and not isinstance(args[1], torch.dtype | None):
            if isinstance(args[1], _T):
                return self.is_on_gpu(args[1])
            args[1] = "cpu" if (to_gpu := _names_gpu(args[1])) else args[1]
            return to_gpu
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # of torch.set_default_device
        if device is None or func is torch._C._nn._parse_to:
            return None
        kwargs["device"] = "cpu" if _names_gpu(device) else device
        return _names_gpu(device)

    def _run(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        to_gpu = self._destination(func, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        result = func(*args, **kwargs)
        if not (results := list(_tensors([result]))):
            return result
        first = args[0] if args and isinstance(args[0], _T) else None
        source = None if first is None else _storage(first)
        if to_gpu is None:
            to_gpu = any(map(self.is_on_gpu, _tensors((*args, *kwargs.values()))))
        elif func in _MAY_SHARE:
            moves = to_gpu != (first is not None and self.is_on_gpu(first))
            if moves and (first is None or _storage(result) is source):
                results = [result := result.clone()]
        for storage in map(_storage, results if to_gpu else ()):
            if storage is not None and storage is not source:  # which a view or an update keeps
                storage.stands_for_gpu = True
        if func in _EMPTY and open_scopes and kwargs.get("out") is None:
            _poison(result)
        return result


def _with_mode(f: Callable[..., Any], in_backward: bool = True) -> Callable[..., Any]:
    """A mode is off while it handles `backward`, and so would be in every `Function.backward`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _CudaOnCpu(in_backward):
            return f(*args, **kwargs)

    return wrapper


def _call_custom_op(bodies: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    mode = _CudaOnCpu()  # which is off while it handles the op
    if "CUDA" in bodies and ("CPU" not in bodies or any(map(mode.is_on_gpu, _tensors(args)))):
        with mode:
            return bodies["CUDA"](*args, **kwargs)
    return bodies["CPU"](*args, **kwargs)


def _custom_ops(register: Callable[..., None]) -> Callable[..., None]:
    """torch sees only CPU tensors, so an op's body for the CPU has to pick among its bodies."""

    def wrapper(library: Any, op: Any, body: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        if library.ns in ("aten", "prims") or body is torch.library.fallthrough_kernel:
            key = ""
        if key == "CompositeExplicitAutograd":  # one body for all devices
            register(library, op, _with_mode(body, in_backward=False), key, **options)
        elif key in ("CPU", "CUDA"):
            bodies = vars(library).setdefault("bodies", {}).setdefault(op, {})
            if not bodies:
                register(library, op, partial(_call_custom_op, bodies), "CPU", **options)
            bodies[key] = body
        else:
            register(library, op, body, dispatch_key, **options)

    return wrapper


def _restoring(restore: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Lets `torch.load` put a storage on "cuda"."""

    def wrapper(storage: Any, location: str) -> Any:
        if not _names_gpu(location):
            return restore(storage, location)
        storage.stands_for_gpu = True
        return storage

    return wrapper


_Generator = torch.Generator


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, _Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        return _Generator("cpu" if _names_gpu(device) else device)


@contextmanager
def cuda_tensors() -> Iterator[None]:
    """Within it, this thread's "cuda" is the CPU."""
    restore = serialization.default_restore_location
    patches = [
        (torch.autograd, "_engine_run_backward", _with_mode(torch.autograd._engine_run_backward)),
        (serialization, "default_restore_location", _restoring(restore)),
        (torch.library.Library, "impl", _custom_ops(torch.library.Library.impl)),
        (torch, "Generator", _AnyGenerator("Generator", (_Generator,), {})),
    ]
    with ExitStack() as stack, cuda_autocast(), _CudaOnCpu():
        for target in patches:
            stack.enter_context(patch.object(*target))
        yield
