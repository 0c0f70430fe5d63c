"""The rewrites of `opt_level=1`, which may change rounding or rescue an overflow."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ....kernels import scalar
from ....kernels.dtypes import FLOATS
from ....kernels.plan import Buffer, Plan
from ...dispatch import Op
from ...ops.copies import Cast
from ...ops.elementary import LOGADDEXP
from ...ops.pointwise import Pointwise
from ..graph import Graph, Node

_ONE = Pointwise(scalar.same, "float")  # of anything and itself

# Gives the inputs from which a function made a value, or () if it did not.
Operands = Callable[[Buffer, Any], tuple[Any, ...]]


def _simpler(y: Buffer, operands: Operands) -> tuple[Op, tuple[Buffer, ...]] | None:
    if (pair := operands(y, scalar.div)) and pair[0] == pair[1]:
        return _ONE, pair
    for argument in operands(y, scalar.log):
        if exponent := operands(argument, scalar.exp):
            return Cast(y.dtype), exponent
        exponents = [
            x for term in operands(argument, scalar.add) for x in operands(term, scalar.exp)
        ]
        if len(exponents) == 2:
            return LOGADDEXP, tuple(exponents)
    return None


def rewrite(graph: Graph) -> Graph:
    """y / y is 1, log(exp(x)) is x, and log(exp(a) + exp(b)) is computed without its overflow."""
    makers = {node.outputs[0]: node for node in graph.nodes if isinstance(node.work, Pointwise)}
    overwritten = {slot for node in graph.nodes if node.work.writes for slot in node.writes}

    def operands(y: Buffer, function: Any) -> tuple[Any, ...]:
        if not ((node := makers.get(y)) and node.work.function is function and y.dtype in FLOATS):
            return ()
        return node.inputs if overwritten.isdisjoint(node.reads | node.writes) else ()

    def rewritten(node: Node) -> Node:
        if not (found := node.outputs and _simpler(node.outputs[0], operands)):
            return node
        op, inputs = found
        if op.plan(Plan(graph.target, inputs), *inputs).layout is not node.outputs[0].layout:
            return node
        return replace(node, name=op.name, work=op, inputs=inputs)

    return graph.with_nodes([rewritten(node) for node in graph.nodes])
