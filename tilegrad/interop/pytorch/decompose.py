"""Asks torch how an op that the table lacks is made of other ops."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx

from ...engine.nested import leaves, map_leaves


def plain_form(op: Any) -> Any:
    """The overload that returns what this one writes: `add` for `add_` and for `add(out=...)`."""
    name, inputs = op._schema.name.partition("::")[2], _inputs(op)
    if name == "normal_":
        return torch.ops.aten.normal_functional.default
    if name.startswith("__i") and op._schema.is_mutable:
        name = f"__{name[3:]}"
    elif name.endswith("_") and not name.endswith("__"):
        name = name[:-1]
    elif not any(x.is_out and x.name == "out" for x in op._schema.arguments):
        return op
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if packet else []
    pure = [x for x in overloads if not x._schema.is_mutable]
    return next((x for x in pure if _inputs(x) == inputs), pure[0] if pure else op)


def _inputs(op: Any) -> list[str]:
    return [str(x.type) for x in op._schema.arguments if not x.kwarg_only]


def with_some(kind: type, nest: Any, values: Iterable[Any]) -> Any:
    """The same nesting, with `values` in place of the leaves of this kind."""
    given = iter(values)
    return map_leaves(lambda x: next(given) if isinstance(x, kind) else x, nest)


def decomposition(op: Any, node: Any) -> Any:
    """A graph that computes `op` of a node's arguments from the nodes among them, or None."""
    is_composite = op._can_decompose()
    rule = op.decompose if is_composite else core_aten_decompositions().get(op)
    rule = rule or decomposition_table.get(op)
    if rule is None:
        return None
    arguments = _mutable((node.args, {name: x for name, x in node.kwargs.items() if name != "out"}))
    examples = [x.meta["val"] for x in leaves(arguments) if isinstance(x, torch.fx.Node)]
    sizes = (n for x in examples for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    if not all(type(n) is int for n in sizes):
        return None  # it would hold for one size only

    def call(*tensors: Any) -> Any:
        args, kwargs = with_some(torch.fx.Node, arguments, tensors)
        return rule(*args, **kwargs)

    blanks = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in examples]
    try:
        # Before dispatch, a composite op would be recorded as itself.
        return make_fx(call, tracing_mode="fake", pre_dispatch=not is_composite)(*blanks)
    except Exception:  # a rule may decline these arguments in any way, and the op is then missing
        return None


def _mutable(nest: Any) -> Any:
    """Plain lists and dicts for torch.fx's own."""
    if isinstance(nest, dict):
        return {name: _mutable(x) for name, x in nest.items()}
    return [_mutable(x) for x in nest] if isinstance(nest, list | tuple) else nest
