"""MindSpore's modules: the names that map straight onto tilegrad's. Its `nn` is in cells.py."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ... import Parameter as _Parameter
from ... import Tensor, get_default_device, random
from ... import functional as F
from ...autodiff import Grad
from ...engine.nested import leaves, map_leaves
from ...kernels.dtypes import FLOATS, TRITON_TYPES, bool_
from ..mirror import Names, by_name


def extend_tensors() -> None:
    """Ops return plain tensors, so further methods have to go on the class itself."""
    for name, method in {"asnumpy": Tensor.numpy, "set_data": Tensor.set_value}.items():
        setattr(Tensor, name, method)


class Parameter(_Parameter):
    """tilegrad's, with MindSpore's arguments."""

    def __init__(
        self, default_input: Any, name: str | None = None, requires_grad: bool = True
    ) -> None:
        super().__init__(default_input, name=name)
        self.requires_grad = requires_grad


GRAPH_MODE, PYNATIVE_MODE = 0, 1
_context: dict[str, Any] = {"mode": PYNATIVE_MODE, "device_id": 0}


def set_context(**settings: Any) -> None:
    """Only notes the settings: in any mode and for any target, ops run on the default device."""
    _context.update(settings)


def get_context(attr_key: str) -> Any:
    """A setting of `set_context`."""
    if attr_key == "device_target" and attr_key not in _context:
        return "GPU" if get_default_device().target.is_gpu else "CPU"
    if attr_key not in _context:
        raise ValueError(f"get_context: {attr_key!r} has not been set")
    return _context[attr_key]


# Gradients


def _holds_tensors(nest: Any) -> bool:
    return any(isinstance(x, Tensor) for x in leaves(nest))


def _aliases(args: Sequence[Any]) -> list[Any]:
    """The same values in tensors of their own, so that each use gets its own gradient."""

    def own(x: Any) -> Any:
        return +x if isinstance(x, Tensor) else x

    return [map_leaves(own, x) if _holds_tensors(x) else x for x in args]


def _differentiate(
    f: Callable[..., Any], args: Sequence[Any], weights: Any, sens: Any = None, aux: bool = False
) -> tuple[Any, list[Any], Any]:
    """The result of `f`, a gradient for each argument with tensors, and the weights'."""
    found: dict[Tensor, Tensor] = {}
    args = _aliases(args)
    variables = [x for x in leaves([args, weights]) if isinstance(x, Tensor) and x.dtype in FLOATS]
    with Grad().wrt(*variables, callback=found.__setitem__) as backward:
        result = f(*_aliases(args))
        backward(leaves(result[0] if aux else result), None if sens is None else leaves(sens))

    def gradient(x: Any) -> Tensor | None:
        if not isinstance(x, Tensor):
            return None
        return found[x] if x in found else F.zeros_like(x)

    weights = tuple(weights) if isinstance(weights, list) else weights
    dxs = [map_leaves(gradient, x) if _holds_tensors(x) else None for x in args]
    return result, dxs, map_leaves(gradient, weights)


@dataclass
class GradOperation:
    """Makes gradient functions: of the first input, of all inputs, or of a list of weights.

    With `sens_param`, the function takes the output's gradient as its last argument.
    """

    get_all: bool = False
    get_by_list: bool = False
    sens_param: bool = False

    def __call__(self, fn: Callable[..., Any], weights: Any = None) -> Callable[..., Any]:
        if self.get_by_list and weights is None:
            raise ValueError("GradOperation: get_by_list=True needs the weights")

        def gradients(*args: Any, **kwargs: Any) -> Any:
            args, sens = (args[:-1], args[-1]) if self.sens_param else (args, None)
            listed = weights if self.get_by_list else None
            _, dxs, dweights = _differentiate(functools.partial(fn, **kwargs), args, listed, sens)
            of_inputs = tuple(dx for dx in dxs if dx is not None)
            if self.get_by_list:
                return (of_inputs, dweights) if self.get_all else dweights
            return of_inputs if self.get_all else of_inputs[0]

        return gradients


def value_and_grad(
    fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """Makes a function that gives `fn`'s result, and the gradients of inputs, weights or both."""
    if grad_position is None and weights is None:
        raise ValueError("grad: needs grad_position, weights or both")

    def both(*args: Any, **kwargs: Any) -> Any:
        f = functools.partial(fn, **kwargs)
        result, dxs, dweights = _differentiate(f, args, weights, aux=has_aux)
        if grad_position is None:
            return result, dweights
        picked = tuple(dxs[i] for i in leaves(grad_position))
        of_inputs = picked[0] if len(picked) == 1 else picked
        return result, of_inputs if weights is None else (of_inputs, dweights)

    return both


def grad(
    fn: Callable[..., Any], grad_position: Any = 0, weights: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, with only the gradients, and with `has_aux` the later outputs."""
    both = value_and_grad(fn, grad_position, weights, has_aux)

    def gradients(*args: Any, **kwargs: Any) -> Any:
        result, grads = both(*args, **kwargs)
        return (grads, tuple(result[1:])) if has_aux else grads

    return gradients


# Ops. MindSpore makes each as an object, which is then called: `Mul()(x, y)`.


def _primitive(f: Callable[..., Any]) -> Callable[[], Callable[..., Any]]:
    return lambda: f


def _reduction(f: Callable[..., Tensor]) -> Callable[..., Callable[..., Tensor]]:
    def make(keep_dims: bool = False) -> Callable[..., Tensor]:
        return lambda x, axis=(): f(x, None if axis in ((), []) else axis, keep_dims)

    return make


def _product(transpose_a: bool = False, transpose_b: bool = False) -> Callable[..., Tensor]:
    return functools.partial(F.matmul, transpose_a=transpose_a, transpose_b=transpose_b)


# By the name of the object. The function has the same one in lower case.
_PLAIN = [
    *("Add", "Sub", "Mul", "Div", "Pow", "Maximum", "Minimum", "Equal", "Greater", "Less"),
    *("Abs", "Neg", "Sign", "Floor", "Square", "Sqrt", "Rsqrt", "Exp", "Log", "Sin", "Cos"),
    *("ReLU", "Sigmoid", "Tanh", "Reshape", "Transpose"),
]
_OTHERS = by_name(F.concat, F.expand_dims, F.matmul, F.ones_like, F.stack, F.tile, F.zeros_like)
_FUNCTIONS = {name.lower(): getattr(F, name.lower()) for name in _PLAIN} | _OTHERS
_RENAMED: dict[str, Callable[..., Any]] = {
    "Cast": Tensor.astype,
    "ExpandDims": F.expand_dims,
    "Flatten": functools.partial(F.flatten, start_axis=1),
    "OnesLike": F.ones_like,
    "RealDiv": F.div,
    "Select": F.where,
    "Shape": lambda x: x.shape,
    "TensorAdd": F.add,
    "Tile": F.tile,
    "ZerosLike": F.zeros_like,
}
_OPERATIONS: dict[str, Any] = {
    **{name: _primitive(_FUNCTIONS[name.lower()]) for name in _PLAIN},
    **{name: _primitive(f) for name, f in _RENAMED.items()},
    **{f"Reduce{f.__name__.title()}": _reduction(f) for f in (F.sum, F.mean, F.max, F.min, F.prod)},
    "BatchMatMul": _product,
    "MatMul": _product,
    "Concat": lambda axis=0: functools.partial(F.concat, axis=axis),
    "Stack": lambda axis=0: functools.partial(F.stack, axis=axis),
    "LogSoftmax": lambda axis=-1: functools.partial(F.logsoftmax, axis=axis),
    "Softmax": lambda axis=-1: functools.partial(F.softmax, axis=axis),
    "Squeeze": lambda axis=(): functools.partial(F.squeeze, axis=None if axis == () else axis),
}

_DTYPES = {"bool_" if dtype == bool_ else dtype.name: dtype for dtype in TRITON_TYPES}
_COMMON = by_name(Tensor, Parameter) | {"ParameterTuple": tuple, "set_seed": random.seed}
_MODES = {"GRAPH_MODE": GRAPH_MODE, "PYNATIVE_MODE": PYNATIVE_MODE}
_CONTEXT = _MODES | by_name(get_context, set_context)
_GRADIENTS = by_name(grad, value_and_grad)
_COMPOSITE = by_name(GradOperation)
_FUNCTIONAL = {
    **_FUNCTIONS,
    **_GRADIENTS,
    "stop_gradient": Tensor.detach,
    "depend": lambda value, expr: value,  # ops run in the order that they are called
}
_ADVICE = {
    "dataset": "use tilegrad.data",
    "Model": "write the loop with mindspore.value_and_grad",
    "save_checkpoint": "use tilegrad.save(net.state_dict(), path)",
    **dict.fromkeys(
        ("load_checkpoint", "load_param_into_net"), "use net.load_state_dict(tilegrad.load(path))"
    ),
    "initializer": 'pass a layer a tensor or a name such as "he_normal", or use tilegrad.nn.init',
    **dict.fromkeys(("jit", "ms_function"), "use tilegrad.jit.trace"),
}

MODULES = {
    "mindspore": Names(own=_COMMON | _CONTEXT | _DTYPES | _GRADIENTS, advice=_ADVICE),
    "mindspore.nn": Names("tilegrad.compat.for_mindspore.cells"),
    "mindspore.nn.cell": Names("tilegrad.compat.for_mindspore.cells"),
    "mindspore.ops": Names(own=_OPERATIONS | _FUNCTIONAL | _COMPOSITE),
    "mindspore.ops.operations": Names(own=_OPERATIONS),
    "mindspore.ops.functional": Names(own=_FUNCTIONAL),
    "mindspore.ops.composite": Names(own=_COMPOSITE),
    "mindspore.context": Names(own=_CONTEXT),
    "mindspore.dtype": Names(own=_DTYPES),
    "mindspore.common": Names(own=_COMMON),
    "mindspore.common.dtype": Names(own=_DTYPES),
    "mindspore.common.parameter": Names(own=_COMMON),
    "mindspore.common.tensor": Names(own=_COMMON),
}
