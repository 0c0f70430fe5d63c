"""`launch`, which runs a user's own Triton kernel on tensors."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import triton.language as tl
from triton.runtime import Autotuner, Heuristics, JITFunction

from ...kernels.dtypes import DType, int32
from ...kernels.layout import Ints, Layout
from ...kernels.plan import Buffer, Const, Launch, Multiple, Plan, buffers_in, leaves
from ...kernels.pointwise import plan_copy, plan_dense
from ..conversion import as_dtype
from ..device import DeviceLike, get_device
from ..device.base import Device, open_scopes
from ..device.compiler import UNFIT_CONFIG, pruned_configs
from ..dispatch import Call, Gradients, Op, Operand, apply
from ..observers import observers
from ..tensor import Tensor
from .arguments import as_ints, as_shape
from .creation import as_number
from .views import check_broadcasts

Grid = int | Sequence[int] | Callable[[dict[str, Any]], Any]

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "debug")


class Out:
    """Stands, among the arguments of `launch`, for a new row-major tensor that the kernel fills.

    `init` is a number or a tensor for it to start from. With none, the kernel must write it all.
    `device` matters only to a launch with no tensor among its arguments.
    """

    def __init__(
        self, shape: Any, dtype: Any = "float32", init: Any = None, device: DeviceLike = None
    ) -> None:
        self.shape, self.dtype, self.device = as_shape("Out", shape), as_dtype(dtype), device
        if isinstance(init, Tensor):
            check_broadcasts("Out", init.shape, self.shape)
        elif init is not None:
            init = as_number("Out", init, self.dtype)
        self.init = init


class Strided:
    """Stands, among the arguments of `launch`, for a tensor as it lies in memory, with no copy.

    The kernel gets the address of its first element, and should be given `tensor.strides` too.
    A stride may be 0 or negative. Grids and heuristics see the tensor's attributes through it.
    """

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Strided: needs a Tensor, got {type(tensor).__name__}")
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "tensor"), name)


@dataclass(frozen=True)
class _Operand:
    """Marks where the op's next operand goes: a tensor, a number, or the `init` of an output."""

    output: tuple[Ints, DType] | None = None
    narrow: bool = False  # an integer that is passed in 32 bits
    factor: int = 1
    strided: bool = False


@dataclass(frozen=True)
class _Constant(Const):
    spelling: str  # True, 1 and 1.0 are equal, but compile differently


class UserKernel(Op):
    kernel: JITFunction
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]  # one for each of the kernel's parameters
    options: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    def plan(self, plan: Plan, *operands: Any) -> tuple[Buffer, ...]:
        remaining, outputs = iter(operands), []

        def planned(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return getattr(argument, "_make", tuple)(map(planned, argument))
            if not isinstance(argument, _Operand):
                return argument
            x = next(remaining)
            if argument.output:
                outputs.append(plan.empty(*argument.output))
                return plan_copy(plan, x, outputs[-1]) if x else outputs[-1]
            if not x.by_value:
                return x if argument.strided else plan_dense(plan, x)
            x = replace(x, layout=Layout((), (), int32)) if argument.narrow else x
            return Multiple(x, argument.factor)

        args = dict(zip(self.kernel.arg_names, map(planned, self.arguments), strict=True))
        writes = frozenset(name for name, x in args.items() if {*buffers_in([x])} & {*outputs})
        if 0 not in self.grid:
            plan.launches.append(Launch(self.kernel, self.grid, args, writes, dict(self.options)))
        return tuple(outputs)

    def backward(self, call: Call, *grads: Any) -> Gradients:
        raise NotImplementedError(
            f"the kernel {self.name} has no gradient: launch it in the forward of a Function"
        )


def _declared(parameter: Any, value: Any, operands: list[Operand]) -> Any:
    """What of one argument is compiled in, by Triton's own rules. The rest joins `operands`."""
    value = value.item() if isinstance(value, np.generic) else value
    if parameter.is_constexpr or value is None or isinstance(value, str | JITFunction | tl.dtype):
        if isinstance(value, Tensor | Strided | Out | list | dict):
            raise TypeError(
                f"launch: {parameter.name} is a constexpr, and cannot be a {type(value).__name__}"
            )
        return _Constant(value, repr(value))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_declared(parameter, x, operands) for x in value)
    if isinstance(value, Out):
        operands.append(value.init)
        return _Operand((value.shape, value.dtype))
    if isinstance(value, Strided):
        operands.append(value.tensor)
        return _Operand(strided=True)
    if not isinstance(value, Tensor | int | float):
        raise TypeError(
            f"launch: {parameter.name} must be a Tensor, an Out or a number, "
            f"got {type(value).__name__}"
        )
    annotation = parameter.annotation_type
    if type(value) is not int or annotation.startswith(("fp", "bf")):
        operands.append(float(value) if isinstance(value, float) or type(value) is int else value)
        return _Operand()
    if not -(2**63) <= value < 2**63:
        raise OverflowError(f"launch: {parameter.name}={value} does not fit in int64")
    if value == 1 and not (parameter.do_not_specialize or annotation):
        return _Constant(1, "1")
    operands.append(value)
    narrow = -(2**31) <= value < 2**31 and not annotation.endswith("64")
    return _Operand(None, narrow, 1 if value % 16 or parameter.do_not_specialize else 16)


def _as_grid(grid: Any) -> tuple[int, int, int]:
    sizes = as_ints("launch", "the grid", grid)
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"launch: the grid must be one to three sizes of 0 or more, got {grid}")
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def _launch_plain(
    kernel: JITFunction, grid: Grid, args: Sequence[Any], keywords: dict[str, Any], device: Device
) -> tuple[Tensor, ...]:
    keywords, options = dict(keywords), {"enable_fp_fusion": True}
    options |= {x: keywords.pop(x) for x in _OPTIONS if x in keywords and x not in kernel.arg_names}
    try:
        bound = inspect.signature(kernel.fn).bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"launch: {kernel.__name__}: {error}") from None
    bound.apply_defaults()
    operands: list[Operand] = []
    arguments = tuple(_declared(p, bound.arguments[p.name], operands) for p in kernel.params)
    sizes = _as_grid(grid(bound.arguments) if callable(grid) else grid)
    op = UserKernel(kernel, sizes, arguments, tuple(sorted(options.items())))
    return tuple(apply(op, *operands, device=device))


def _seconds(run: Callable[[], Any], device: Device) -> float:
    """The median time of a few calls."""
    marks = []
    for _ in range(9):
        start = device.mark_time()
        run()
        marks.append((start, device.mark_time()))
    return float(np.median([device.seconds_between(*pair) for pair in marks]))


_chosen: WeakKeyDictionary[Autotuner, dict[Any, Any]] = WeakKeyDictionary()


def _launch_tuned(
    tuner: Autotuner, grid: Grid, args: Sequence[Any], keywords: dict[str, Any], device: Device
) -> tuple[Tensor, ...]:
    """Every launch has new outputs, so timing a config disturbs nothing."""

    def run(config: Any) -> tuple[Tensor, ...]:
        if config.pre_hook:
            raise NotImplementedError("launch: a config's pre_hook cannot run: use Out(init=...)")
        return _launch(tuner.fn, grid, args, {**config.all_kwargs(), **keywords}, device)

    positional = dict(zip(tuner.arg_names, args, strict=False))
    named = positional | keywords
    dtypes = [x.dtype for x in named.values() if isinstance(x, Tensor | Strided | Out)]
    key = (device, not open_scopes, *(named.get(name) for name in tuner.keys), *dtypes)
    chosen = _chosen.setdefault(tuner, {})
    if key not in chosen:
        tracer = observers.tracer
        with tracer.aside("a kernel was tuned, which happens once") if tracer else nullcontext():
            chosen[key] = _best(pruned_configs(tuner, positional, keywords), run, device)
    tuner.best_config = chosen[key]
    return run(chosen[key])


def _best(configs: list[Any], run: Callable[[Any], Any], device: Device) -> Any:
    times, refusal = {}, None
    for config in configs:
        try:
            run(config)
        except UNFIT_CONFIG as error:
            refusal = error
            continue
        # With no GPU no time would mean anything, and the first config wins.
        times[config] = _seconds(partial(run, config), device) if device.is_real_gpu else 0.0
        if not (device.is_real_gpu or open_scopes):  # but a GPU would run them all, so checks do
            break
    if not times:
        raise ValueError(f"launch: no config of the kernel fits {device}: {refusal}")
    return min(times, key=times.__getitem__)


def _launch(
    kernel: Any, grid: Grid, args: Sequence[Any], keywords: dict[str, Any], device: Device
) -> tuple[Tensor, ...]:
    if isinstance(kernel, Autotuner):
        return _launch_tuned(kernel, grid, args, keywords, device)
    if isinstance(kernel, Heuristics):
        keywords = dict(keywords)
        for name, rule in kernel.values.items():
            keywords[name] = rule(dict(zip(kernel.arg_names, args, strict=False)) | keywords)
        return _launch(kernel.fn, grid, args, keywords, device)
    if not isinstance(kernel, JITFunction):
        raise TypeError(f"launch: needs a @triton.jit function, got {type(kernel).__name__}")
    return _launch_plain(kernel, grid, args, keywords, device)


def launch(kernel: Any, grid: Grid, /, *args: Any, **constants: Any) -> tuple[Tensor, ...]:
    """Runs a `@triton.jit` kernel, and returns a new tensor for each `Out` among its arguments.

        (z,) = launch(add, (triton.cdiv(n, 256),), x, y, Out(x.shape, x.dtype), n, BLOCK=256)

    The kernel sees tensors row-major, unless they are `Strided`, and must write only to the
    outputs. `grid` is up to three sizes, or a function of the arguments by name. `num_warps`,
    `num_stages`, `triton.heuristics` and `triton.autotune` work as in Triton; with no GPU, the
    first config that fits is taken.
    """
    every = leaves((*args, *constants.values()))
    given = [x.tensor if isinstance(x, Strided) else x for x in every]
    outputs = [x for x in given if isinstance(x, Out)]
    tensors = [x for x in (*given, *(y.init for y in outputs)) if isinstance(x, Tensor)]
    place = tensors[0].device if tensors else next((y.device for y in outputs if y.device), None)
    return _launch(kernel, grid, args, constants, get_device(place))
