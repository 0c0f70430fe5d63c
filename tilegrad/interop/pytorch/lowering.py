"""Turns the graph that torch exported into steps, through the table of ATen ops."""

import inspect
import operator
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from ...engine.conversion import as_dtype
from ...engine.device.base import Device
from ...engine.mutation import make_state
from ...engine.nested import leaves
from ...engine.ops.copies import assign
from ...engine.tensor import Tensor
from ...kernels.dtypes import DType
from .aten import TABLE, layers
from .decompose import decomposition, plain_form
from .program import Origin, Slot, Step
from .writes import Variable, with_gradient_of, written

# Keywords that say where and how a result is stored, and not what it holds.
_STORAGE = {"device", "generator", "layout", "memory_format", "pin_memory", "requires_grad"}
_ARITHMETIC = ("_operator", "builtins", "math")  # the homes of functions on sizes
_TRACKING = (layers.batch_norm, layers.instance_norm)  # their schemas hide that they write
_NARROWED = {"float64": "float32", "int64": "int32"}
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')
_TORCH = torch.__path__[0]


def our_dtype(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    return as_dtype(_NARROWED.get(name, name))


def names_of(op: Any) -> tuple[str, str]:
    """An overload's name in the table, and the name that all of the op's overloads share."""
    name = op._schema.name.removeprefix("aten::")
    return f"{name}.{op._overloadname}", name


def is_users(file: str) -> bool:
    """Whether a file holds a model's own code."""
    in_stdlib = os.path.dirname(file) == os.path.dirname(os.__file__)
    return not in_stdlib and not file.startswith((f"{_TORCH}/", __file__.rpartition("/")[0], "<"))


def memory_of(value: Any) -> Any:
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None


def _is_view(node: Any) -> bool:
    first: Any = node.args[0] if node.args else None
    memory = memory_of(node.meta.get("val"))
    is_node = isinstance(first, torch.fx.Node)
    return memory is not None and is_node and memory == memory_of(first.meta.get("val"))


def _is_write(op: Any) -> bool:
    """An op such as `squeeze_` is none: it gives a view, which the graph uses from then on."""
    is_mutable = isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable
    return is_mutable and torch.Tag.inplace_view not in op.tags


class Lowering:
    """Collects the steps and the constants of one graph. `modules` are the keys of the model's."""

    def __init__(self, modules: Collection[str], first_slot: int, device: Device) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Tensor] = {}
        self.indices = count(first_slot)
        self._modules, self._device = modules, device
        self._origin = Origin()
        self._within: list[Any] = []  # the ops whose decompositions are being lowered

    def constant(self, value: Any) -> Variable:
        index = next(self.indices)
        self.constants[index] = Tensor(value, device=self._device)
        make_state(self.constants[index])  # a captured CUDA graph then reads it where it is
        return Variable(Slot(index, False), role="constant")

    def graph(self, module: Any, operands: Sequence[Any]) -> Any:
        """Lowers a graph whose placeholders hold `operands`. Returns what its outputs hold."""
        known: dict[Any, Any] = {}
        remaining, outer = iter(operands), self._origin
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "placeholder":
                known[node] = next(remaining)
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(module)
                known[node] = self.constant(value) if isinstance(value, torch.Tensor) else value
            elif node.op == "call_function":
                self._origin = outer if self._within else self._origin_of(node, outer)
                known[node] = self._call(node, args, kwargs)
        self._origin = outer
        return args[0]

    def _origin_of(self, node: Any, outer: Origin) -> Origin:
        stack = node.meta.get("nn_module_stack", {})
        calls = ((call, path.partition(".")[2]) for call, (path, _) in stack.items())
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        lines = [x for x in frames if is_users(x[0])]
        lines = lines or [x for x in frames if x[0].startswith(_TORCH)]
        return outer._replace(
            calls=tuple(call for call in calls if call[1] in self._modules),
            line="{}:{}: {}".format(*lines[-1]) if lines else "the model's forward",
        )

    def _call(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = node.target
        name = getattr(op, "__name__", str(op))
        if name == "wrap_with_set_grad_enabled":
            self._origin = self._origin._replace(recorded=args[0])
            return self.graph(args[1], args[2:])
        if name == "wrap_with_autocast":  # it can keep our `autocast` out, but not start it
            self._origin = self._origin._replace(follows_autocast=args[2])
            return self.graph(args[4], args[5:])
        if op is operator.getitem and not isinstance(args[0], Variable):
            return args[0][args[1]]
        if not isinstance(op, torch._ops.OpOverload):
            on_sizes = getattr(op, "__module__", "") in _ARITHMETIC or name.startswith("sym_")
            result = self._value(node, name, op if on_sizes else None, args, kwargs)
            self.steps[-1].is_repeatable = True
            return result
        if not op._schema.returns and not op._schema.is_mutable:
            return None  # an assertion
        plain = plain_form(op)
        target = kwargs.get("out", args[0]) if _is_write(op) and plain is not op else None
        kwargs = kwargs if plain is op else {name: x for name, x in kwargs.items() if name != "out"}
        function, passed = self._mapping(plain, args, kwargs)
        if function is None and plain not in self._within and (found := decomposition(plain, node)):
            self._within.append(plain)
            inputs = [x for x in leaves([*args, *kwargs.values()]) if isinstance(x, Variable)]
            result = self.graph(found, inputs)
            self._within.pop()
        else:
            result = self._value(node, names_of(plain)[0], function, args, passed)
            step, is_random = self.steps[-1], torch.Tag.nondeterministic_seeded in plain.tags
            step.has_effect = plain._schema.is_mutable or function in _TRACKING
            step.is_repeatable = plain.namespace == "aten" and not (step.has_effect or is_random)
        return result if target is None else self._write(target, result)

    def _mapping(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The table's function, if it takes these arguments, and the keywords to call it with."""
        passed = {name: x for name, x in kwargs.items() if name not in _STORAGE}
        function = next((TABLE[name] for name in names_of(op) if name in TABLE), None)
        if function is None:
            return None, passed
        signature = inspect.signature(function)
        if "device" in signature.parameters:
            passed["device"] = self._device
        try:
            signature.bind(*args, **passed)
        except TypeError:
            return None, passed
        return function, passed

    def _value(self, node: Any, name: str, function: Any, args: Any, kwargs: Any) -> Variable:
        example = node.meta.get("val")
        is_tensor = isinstance(example, torch.Tensor)
        if is_tensor and example.is_complex():
            name, function = f"{name.removesuffix('.default')} on complex numbers", None
        step = self._emit(name, function, args, kwargs, is_tensor)
        step.dtype = our_dtype(example.dtype) if is_tensor and function else None
        if _is_view(node) and not _is_write(node.target):
            return Variable(step.result, args[0], step, args[0].root.version)
        return Variable(step.result)

    def _emit(self, name: str, function: Any, args: Any, kwargs: Any, flows: bool = True) -> Step:
        name = (names_of(self._within[0])[0] if self._within else name).removesuffix(".default")
        args, kwargs = self._operand(args), self._operand(dict(kwargs))
        result = Slot(next(self.indices), flows)
        self.steps.append(Step(name, function, args, kwargs, result, self._origin))
        return self.steps[-1]

    def _operand(self, x: Any) -> Any:
        if isinstance(x, Variable):
            return self.read(x)
        if isinstance(x, list | tuple):
            return [self._operand(item) for item in x]
        if isinstance(x, dict):
            return {name: self._operand(item) for name, item in x.items()}
        if isinstance(x, torch.dtype):
            return x if x.is_complex else our_dtype(x)
        return None if isinstance(x, torch.device | torch.layout | torch.memory_format) else x

    def read(self, x: Variable) -> Slot:
        """Its slot, after taking it again if it is a view of something that has been written."""
        if x.base is not None and x.view is not None and x.version != x.root.version:
            args = [self.read(x.base), *x.view.args[1:]]
            x.slot, x.version = Slot(next(self.indices), x.slot.flows), x.root.version
            origin = self._origin._replace(recorded=x.view.origin.recorded)
            self.steps.append(replace(x.view, args=args, result=x.slot, origin=origin))
        return x.slot

    def _write(self, target: Variable, value: Variable) -> Variable:
        root, slot, name = target.root, self.read(value), "in-place write"
        if root.role == "constant":
            raise NotImplementedError(
                f"from_torch: {self._origin.line}\nwrites to a tensor that the module keeps as a "
                "plain attribute: make it a buffer, with register_buffer"
            )
        whole, path = slot, target.path()
        if path:
            step = self._emit(name, written, [root, slot, path], {})
            whole, step.is_repeatable = step.result, True
        is_seen = self._origin.recorded and all(view is not TABLE["detach"] for view, *_ in path)
        if root.role != "result":
            step = self._emit(name, assign, [root, whole], {}, False)
            step.origin, step.has_effect = step.origin._replace(recorded=is_seen), True
        elif is_seen:
            root.slot = whole
        else:
            step = self._emit(name, with_gradient_of, [root, whole], {})
            step.origin, step.is_repeatable = step.origin._replace(recorded=True), True
            root.slot = step.result
        root.version += 1
        if root is not target:
            target.slot, target.version = slot, root.version
        return target
