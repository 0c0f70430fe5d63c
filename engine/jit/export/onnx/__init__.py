"""Writes a listing as ONNX: `ops.py` has a rule for each op, and `writer.py` builds the graph."""

from .....kernels.dtypes import working_dtype
from .....kernels.plan import Buffer
from ....ops.pointwise import Pointwise
from ...tracer import TraceError
from ..listing import Listing
from ..table import name_of
from .ops import RULES
from .writer import Value, Writer

_LARGEST = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def to_onnx(listing: Listing, metadata: dict[str, str]) -> bytes:
    """Like the kernels, each op computes in its working dtype and rounds its result."""
    missing = {node.name for node in listing.nodes if name_of(node.work) not in RULES}
    if missing:
        raise TraceError(f"these ops cannot be exported to ONNX: {', '.join(sorted(missing))}")
    if (nbytes := sum(x.size * x.dtype.itemsize for x in listing.constants)) > _LARGEST:
        raise ValueError(f"the weights take {nbytes:,} bytes, and the limit of ONNX is 2 GB")
    if shared := listing.inputs.keys() & listing.outputs.keys():
        raise ValueError(f"dump: in ONNX, an input and an output cannot both be {shared.pop()}")

    w = Writer([*listing.inputs, *listing.outputs])
    values = {x: w.input(name, listing.shape(x), x.dtype) for name, x in listing.inputs.items()}
    for x, held in listing.constants.items():
        values[x] = w.number(held, x.dtype) if x.by_value else w.constant(held.numpy())

    def value(x: Buffer) -> Value:
        if x not in values:
            maker = next(node.name for node in listing.nodes if x in node.outputs)
            raise TraceError(f"the further outputs of {maker} cannot be exported to ONNX")
        return values[x]

    for node in listing.nodes:
        op, y = node.work, node.outputs[0]
        common = op._dtype([x for x in node.inputs if x]) if isinstance(op, Pointwise) else None
        w.shape, w.dtype, w.node = listing.shape(y), working_dtype(common or y.dtype), node
        w.shapes = [x and listing.shape(x) for x in node.inputs]
        inputs = (x and w.cast(value(x), working_dtype(common or x.dtype)) for x in node.inputs)
        results = RULES[name_of(op)](w, *inputs)
        results = results if isinstance(results, list) else [results]
        values |= {y: w.cast(x, y.dtype) for y, x in zip(node.outputs, results, strict=False)}
    for name, y in listing.outputs.items():
        w.output(name, value(y), listing.shape(y))
    return w.serialized(metadata)
