"""PyTorch's methods of a tensor."""

import dis
import functools
import sys
from numbers import Integral
from typing import Any

from .. import functional as F
from ..engine.conversion import as_dtype
from ..engine.tensor import TRACKING, Parameter, Tensor, layout_of
from ..interop.pytorch.aten import TABLE
from .functions import OTHERWISE, SHARED
from .tools import Function, Refusal, add_methods, by_keyword, sizes, with_keywords

_FROM_F = """
    abs acos add all any argmax argmin asin atan ceil cos cosh cumsum div dot erf exp expm1 floor
    gather isinf isnan log log1p logsumexp matmul maximum minimum mul neg norm pow relu roll rsqrt
    sigmoid sign sin sinh softmax sqrt square sub tan tanh tril triu
"""
_FROM_ATEN = """
    argsort clip clone contiguous expand_as index_add logical_and logical_not logical_or new_full
    remainder reshape_as round scatter scatter_add split squeeze t type_as unfold view_as
"""
_DTYPES = {
    "bfloat16": "bfloat16",
    "bool": "bool",
    "byte": "uint8",
    "float": "float32",
    "half": "float16",
    "int": "int32",
    "long": "int64",
}

# A tensor is a value, so `p.data.mul_(2)` and `x[0].zero_()` would change a copy without a word.
_IN_PLACE = {
    "add_": "x += y",
    "clamp_": "x.set_value(F.clip(x, low, high))",
    "copy_": "x.set_value(y)",
    "div_": "x /= y",
    "fill_": "x[...] = value",
    "index_add_": "x = F.index_add(x, axis, index, source)",
    "masked_fill_": "x = x.masked_fill(mask, value)",
    "mul_": "x *= y",
    "normal_": "nn.init.normal_(x, mean, std)",
    "relu_": "x = F.relu(x)",
    "scatter_": "x = F.scatter(x, axis, index, source)",
    "scatter_add_": "x = F.scatter_add(x, axis, index, source)",
    "squeeze_": "x = F.squeeze(x, axis)",
    "sub_": "x -= y",
    "uniform_": "nn.init.uniform_(x, low, high)",
    "unsqueeze_": "x = F.expand_dims(x, axis)",
    "zero_": "x[...] = 0",
}
_ON_ITSELF = "on the tensor itself and not its .data"
_REFUSALS = {
    **{name: f"write {line}, {_ON_ITSELF}" for name, line in _IN_PLACE.items()},
    "backward": (
        "make gm = GradManager().attach(model.parameters()) once, and write\n"
        "    with gm:\n        loss = ...\n        gm.backward(loss)"
    ),
    "double": "there is no float64, so write x.float()",
    "grad_fn": "the tape belongs to a GradManager, so write gm.backward(x)",
    "nonzero": "for flat indices, write F.cond_take(x != 0, x)[1]",
    "requires_grad_": TRACKING,
    "retain_grad": TRACKING,
}

_LOAD_METHOD, _LOAD_ATTR = dis.opmap.get("LOAD_METHOD"), dis.opmap["LOAD_ATTR"]


def _size(x: Tensor) -> int:
    """The number of elements."""
    # The number must stay a plain int, so only the caller's instruction can tell of `x.size(0)`.
    caller = sys._getframe(1)
    operation, argument = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
    if operation == _LOAD_METHOD or (
        sys.version_info >= (3, 12) and operation == _LOAD_ATTR and argument & 1
    ):
        raise TypeError(
            "size is the number of elements, and not a method: write x.shape[0] for x.size(0), "
            "and x.shape for x.size()"
        )
    return layout_of(x).size


def names_a_dtype(x: Any) -> bool:
    try:
        return x is not None and not isinstance(x, Tensor) and as_dtype(x) is not None
    except TypeError:
        return False


def with_dtypes(to: Function) -> Function:
    """`to(dtype)`, `to(device, dtype)` and `to(tensor)`, beside our `to(device)`."""

    @functools.wraps(to)
    def spelled(self: Any, device: Any = ..., dtype: Any = None, non_blocking: bool = False) -> Any:
        if isinstance(device, Tensor):
            device, dtype = device.device, device.dtype
        elif names_a_dtype(device):
            device, dtype = ..., device
        moved = self if device is ... else to(self, device)
        return moved if dtype is None else moved.astype(dtype)

    return spelled


def _swapping(transpose: Function) -> Function:
    """Two axes are no whole order of three or more. For a matrix they are: see traps.py."""

    @functools.wraps(transpose)
    def spelled(x: Tensor, *args: Any) -> Tensor:
        return F.swapaxes(x, *args) if len(args) == 2 < x.ndim else transpose(x, *args)

    return spelled


def _set_requires_grad(p: Parameter, requires_grad: bool = True) -> Parameter:
    p.requires_grad = requires_grad
    return p


def cuda(x: Any, device: Any = 0) -> Any:
    """Moves a tensor or a module to a GPU, by its number or its name."""
    return x.to(f"gpu{device}" if isinstance(device, Integral) else device)


def _new(make: Function) -> Function:
    return lambda x, *size, dtype=None: make(sizes(size), dtype or x.dtype, x.device)


def install() -> None:
    for name in ("flatten", "max", "mean", "min", "prod", "sum", "var"):
        method = with_keywords(getattr(Tensor, name))
        setattr(Tensor, name, by_keyword(method, *OTHERWISE[name]) if name in OTHERWISE else method)
    Tensor.to = with_dtypes(Tensor.to)  # type: ignore[method-assign]
    Tensor.transpose = _swapping(Tensor.transpose)  # type: ignore[method-assign]
    Tensor.size = property(_size)  # type: ignore[method-assign, assignment]
    methods: dict[str, Function] = {
        **{name: getattr(F, name) for name in _FROM_F.split()},
        **{name: TABLE[name] for name in _FROM_ATEN.split()},
        **{name: functools.partial(Tensor.astype, dtype=dtype) for name, dtype in _DTYPES.items()},
        **SHARED,
        "cpu": lambda x: x.to("cpu"),
        "cuda": cuda,
        "dim": lambda x: x.ndim,
        "element_size": lambda x: x.dtype.itemsize,
        "expand": lambda x, *size: TABLE["expand"](x, sizes(size)),
        "flip": lambda x, *axes, dims=None: F.flip(x, dims or sizes(axes)),
        "is_floating_point": lambda x: layout_of(x).is_float,
        "new_ones": _new(F.ones),
        "new_zeros": _new(F.zeros),
        "numel": lambda x: x.size,
        "permute": lambda x, *axes, dims=None: F.transpose(x, dims or sizes(axes)),
        "repeat": lambda x, *counts: F.tile(x, sizes(counts)),
        "sort": OTHERWISE["sort"][0],
        "std": by_keyword(TABLE["std"], F.std, "axis", "keepdims"),
        "stride": lambda x, dim=None: x.strides if dim is None else x.strides[dim],
        "topk": OTHERWISE["topk"][0],
        "type": Tensor.astype,
        "view": Tensor.reshape,
    }
    add_methods(Tensor, **methods)
    add_methods(Parameter, requires_grad_=_set_requires_grad)
    for name, advice in _REFUSALS.items():
        setattr(Tensor, name, Refusal(name, advice))
