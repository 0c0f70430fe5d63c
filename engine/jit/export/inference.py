"""What `dump` can do to a listing whose weights will no longer change."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ....kernels.dtypes import float16, float32
from ....kernels.plan import Buffer
from ...ops import pointwise
from ...ops.conv import Conv
from ...ops.copies import Cast
from ...ops.matmul import Linear
from ...tensor import Tensor
from ..graph import Node
from .listing import Listing
from .table import fields_of


def fold_constants(listing: Listing, varying: Collection[int] = ()) -> Listing:
    """The nodes whose ids are in `varying` depend on the batch size, and so stay ops."""

    def translate(new: Listing, node: Node, inputs: list[Any]) -> Sequence[Buffer]:
        given = [x for x in inputs if x]
        # A broadcast or a fill is smaller as an op than as its values.
        grows = sum(y.size for y in node.outputs) > max(sum(x.size for x in given), 64)
        if grows or id(node) in varying or not all(x in new.constants for x in given):
            return new.add(node.work, *inputs)
        results = new.compute(replace(node, inputs=tuple(inputs)), new.constants)
        return [new.constant(y) for y in results]

    return listing.translated(translate)


def fold_batch_norm(listing: Listing) -> Listing:
    """Moves a normalisation by constants into the weights of the layer that it alone follows."""
    uses = Counter([*listing.outputs.values(), *(x for node in listing.nodes for x in node.inputs)])

    def translate(new: Listing, node: Node, inputs: list[Any]) -> Sequence[Buffer]:
        if node.work is not pointwise.normalize or uses[node.inputs[0]] > 1:
            return new.add(node.work, *inputs)
        y, *statistics = inputs
        layer = next((x for x in reversed(new.nodes) if y in x.outputs), None)
        op, constants = layer and layer.work, {None, *new.constants}
        folds = isinstance(op, Conv) or (isinstance(op, Linear) and op.transposed and y.ndim == 2)
        if not (layer and folds and constants.issuperset((*layer.inputs[1:], *statistics))):
            return new.add(node.work, *inputs)
        given: list[Any] = [x and new.constants[x] for x in (*layer.inputs[1:], *statistics)]
        given = [x.astype(float32) if isinstance(x, Tensor) else x for x in given]
        weight, bias, mean, scale, shift = given
        bias = 0.0 if bias is None else bias.reshape(mean.shape)
        folded: Any = weight * scale[:, None], ((bias - mean) * scale + shift).reshape(-1)
        folded = tuple(new.constant(x.astype(y.dtype)) for x in folded)
        result, dtype = new.add(layer.work, layer.inputs[0], *folded), node.outputs[0].dtype
        return result if y.dtype == dtype else new.add(Cast(dtype), *result)

    return listing.translated(translate)


def store_float16(listing: Listing) -> Listing:
    """The inputs and outputs stay float32. The kernels compute in float32 whatever they store."""
    halves: dict[Buffer, Buffer] = {}

    def half(new: Listing, x: Buffer | None) -> Buffer | None:
        if x is None or x.by_value or x.dtype != float32:
            return x
        if x not in halves and x in new.constants:
            Tensor(new.constants[x].numpy(), float16, new.device)  # raises if a value overflows
            halves[x] = new.constant(new.constants[x].astype(float16))
        elif x not in halves:
            (halves[x],) = new.add(Cast(float16), x)
        return halves[x]

    def translate(new: Listing, node: Node, inputs: list[Any]) -> Sequence[Buffer]:
        op = node.work
        if halved := {name: float16 for name, x in fields_of(op).items() if x is float32}:
            op = replace(op, **halved)
        return new.add(op, *(half(new, x) for x in inputs))

    new = listing.translated(translate)
    for name, y in new.outputs.items():
        if y.dtype != listing.outputs[name].dtype:
            (new.outputs[name],) = new.add(Cast(listing.outputs[name].dtype), y)
    return new
