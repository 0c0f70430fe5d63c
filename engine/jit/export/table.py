"""The vocabulary of saved graphs: each op, record and function that a file may name.

The strings here are the file format, and never change. The classes and their fields may be renamed,
since fields are matched by position. A new field goes last, with a default for the older files.
"""

from typing import Any, NamedTuple

from ....kernels import gradients as gradient_functions
from ....kernels import resample as filters
from ....kernels.window import Window
from ...ops import (  # noqa: F401 (some for their pointwise ops alone)
    activation,
    attention,
    batch_norm,
    cells,
    color,
    conv,
    copies,
    creation,
    ctc,
    dropout,
    elementary,
    exchange,
    gradients,
    indexing,
    inverse,
    join,
    layer_norm,
    loss,
    nms,
    patches,
    pool,
    random,
    reduce,
    resample,
    roi,
    scan,
    softmax,
    sort,
    take,
    views,
    warp,
)
from ...ops.matmul import Linear, LinearWeightGradient, Matmul
from ...ops.pointwise import Pointwise
from ..passes import rewrites  # noqa: F401


class Row(NamedTuple):
    name: str
    fields: list[str]
    kind: Any  # a class, or a pointwise op itself


def _rows(kinds: dict[str, Any]) -> dict[str, Row]:
    """Each key is a name, and then those of the fields."""
    return {(words := key.split())[0]: Row(words[0], words[1:], x) for key, x in kinds.items()}


_CLASSES = {
    "Alias": views.Alias,
    "Argsort descending": sort.Argsort,
    "Attention causal tf32": attention.Attention,
    "AttentionBackward causal tf32": attention.AttentionBackward,
    "BatchNorm": batch_norm.BatchNorm,
    "BatchNormBackward": batch_norm.BatchNormBackward,
    "Broadcast shape": views.Broadcast,
    "Cast dtype": copies.Cast,
    "Concat axis order": join.Concat,
    "Conv window groups tf32": conv.Conv,
    "ConvInputGradient window groups tf32 shape": conv.ConvInputGradient,
    "ConvWeightGradient window groups tf32": conv.ConvWeightGradient,
    "CountUp size dtype": creation.CountUp,
    "CrossEntropy reduction": loss.CrossEntropy,
    "CrossEntropyBackward": loss.CrossEntropyBackward,
    "Ctc": ctc.Ctc,
    "Cumsum axis backwards": scan.Cumsum,
    "Draw shape normal": random.Draw,
    "DrawIntegers shape": random.DrawIntegers,
    "DrawMask shape order": dropout.DrawMask,
    "Extreme axes keepdims largest": reduce.Extreme,
    "Fill shape dtype order": creation.Fill,
    "Fold window size": patches.Fold,
    "GruCell": cells.GruCell,
    "GruCellBackward": cells.GruCellBackward,
    "Inverse": inverse.Inverse,
    "LastPlaces shape": take.LastPlaces,
    "LayerNorm axes center": layer_norm.LayerNorm,
    "LayerNormBackward axes center parameters": layer_norm.LayerNormBackward,
    "Linear tf32 transposed": Linear,
    "LinearWeightGradient tf32 with_bias": LinearWeightGradient,
    "LstmCell": cells.LstmCell,
    "LstmCellBackward": cells.LstmCellBackward,
    "MapGradients function numbers": gradients.MapGradients,
    "Matmul tf32": Matmul,
    "MaxPool window": pool.MaxPool,
    "Mean axes keepdims": reduce.Mean,
    "MeanSquare axes keepdims root": reduce.MeanSquare,
    "MeasureGradients order root": gradients.MeasureGradients,
    "MixChannels matrix shifts": color.MixChannels,
    "Multinomial count replacement": random.Multinomial,
    "Nonzero count": take.Nonzero,
    "Paste picks shape dtype": indexing.Paste,
    "Permute size": random.Permute,
    "Pool window mode": pool.Pool,
    "Prod axes keepdims": reduce.Prod,
    "Resample filter axes transposed": resample.Resample,
    "Reshape shape": views.Reshape,
    "RoiMax size points": roi.RoiMax,
    "RoiPool size points": roi.RoiPool,
    "RoiUnpool shape points": roi.RoiUnpool,
    "RowMajor": exchange.RowMajor,
    "RowNumbers bounds blamed": take.RowNumbers,
    "ScatterAdd shape": take.ScatterAdd,
    "Slice picks": indexing.Slice,
    "Softmax axis log": softmax.Softmax,
    "SoftmaxBackward axis log": softmax.SoftmaxBackward,
    "Split axis cuts": join.Split,
    "Sum axes keepdims": reduce.Sum,
    "Suppress": nms.Suppress,
    "Take axes": take.Take,
    "Transpose axes": views.Transpose,
    "Unfold window": patches.Unfold,
    "Unpool window mode shape": pool.Unpool,
    "Warp size border linear": warp.Warp,
}
# Each is a scalar function and a kind. After a function is renamed, write "saved_name=new_name".
_POINTWISE = """
    abs/same acos/float acosh/float add/same asin/float asinh/float atan/float atan2/float
    atanh/float bitwise_and/same bitwise_or/same bitwise_xor/same ceil/same constant/same cos/float
    cosh/float div/float dropout/same equal/compare erf/float erf_inverse/float exp/float
    expm1/float floor/same floor_div/same gelu/float gelu_backward/float gelu_tanh/float
    gelu_tanh_backward/float hsigmoid/float hswish/float keeps_weight/compare left_shift/same
    less/compare less_equal/compare log/float log1p/float
    logical_and/logic logical_or/logic logical_xor/logic logsigmoid/float maximum/same minimum/same
    mod/same mul/same neg/same normalize/float not_equal/compare pow/same prelu/float
    prelu_backward/float reflect/same reflect_101/same relu/same relu6/same relu_backward/same
    replicate/same right_shift/same round/same rsqrt/float same/compare same/float sigmoid/float
    sign/same silu/float silu_backward/float sin/float sinh/float softplus/float sqrt/float sub/same
    tan/float tanh/float where/same wrap/same
    hypot/float remainder/same safe_div/float safe_mul/float safe_sub/float
    log_of_sum_of_exps/float=logaddexp/float logaddexp/float
"""


def _pointwise() -> dict[str, Pointwise]:
    ops = {f"{x.name}/{x.kind}": x for x in Pointwise.every}
    return {x.partition("=")[0]: ops[x.rpartition("=")[2]] for x in _POINTWISE.split()}


OPS = _rows(_CLASSES | _pointwise())
RECORDS = _rows(
    {"Axis inputs outputs scale shift": filters.Axis, "Window size stride padding dilation": Window}
)
FUNCTIONS = {
    "gradients.clamped": gradient_functions.clamped,
    "gradients.scaled": gradient_functions.scaled,
    "resample.area": filters.area,
    "resample.cubic": filters.cubic,
    "resample.linear": filters.linear,
    "resample.nearest": filters.nearest,
}
_BY_KIND = {row.kind: row for row in (*OPS.values(), *RECORDS.values())}


def row_of(x: Any) -> Row | None:
    return _BY_KIND.get(x if isinstance(x, Pointwise) else type(x))


def name_of(op: Any) -> str:
    """What files, and the rules for ONNX, call this op."""
    return row.name if (row := row_of(op)) else ""


def fields_of(x: Any) -> dict[str, Any]:
    """Those of an op or a record, under their names in the code."""
    names = getattr(x, "__dataclass_fields__", getattr(x, "_fields", ()))
    return {name: getattr(x, name) for name in names}
