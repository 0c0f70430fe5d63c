"""The vocabulary of saved graphs: each op, record and function that a file may name.

The strings here are the file format, and never change. The classes and their fields may be renamed,
since fields are matched by position. A new field goes last, with a default for the older files.
"""

from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from ....kernels import gradients as gradient_functions
from ....kernels import resample as filters
from ....kernels.window import Window
from ...ops import activation, elementary  # noqa: F401 (for their pointwise ops)
from ...ops.pointwise import Pointwise
from ..passes import rewrites  # noqa: F401


class Row(NamedTuple):
    name: str
    fields: list[str]
    kind: Any  # a class, or a pointwise op itself


def _rows(kinds: dict[str, Any]) -> dict[str, Row]:
    """Each key is a name, and then those of the fields."""
    return {(words := key.split())[0]: Row(words[0], words[1:], x) for key, x in kinds.items()}


# By their files in engine/ops. After a class is renamed, write "SavedName=NewName fields".
_CLASSES = {
    "attention": ["Attention causal tf32", "AttentionBackward causal tf32"],
    "batch_norm": ["BatchNorm", "BatchNormBackward"],
    "cells": ["GruCell", "GruCellBackward", "LstmCell", "LstmCellBackward"],
    "color": ["MixChannels matrix shifts"],
    "conv": [
        "Conv window groups tf32",
        "ConvInputGradient window groups tf32 shape",
        "ConvWeightGradient window groups tf32",
    ],
    "copies": ["Cast dtype"],
    "creation": ["CountUp size dtype", "Fill shape dtype order"],
    "ctc": ["Ctc"],
    "dropout": ["DrawMask shape order"],
    "exchange": ["RowMajor"],
    "gradients": ["MapGradients function numbers", "MeasureGradients order root"],
    "indexing": ["Paste picks shape dtype", "Slice picks"],
    "inverse": ["Inverse"],
    "join": ["Concat axis order", "Split axis cuts"],
    "layer_norm": ["LayerNorm axes center", "LayerNormBackward axes center parameters"],
    "loss": ["CrossEntropy reduction", "CrossEntropyBackward"],
    "matmul": ["Linear tf32 transposed", "LinearWeightGradient tf32 with_bias", "Matmul tf32"],
    "nms": ["Suppress"],
    "patches": ["Fold window size", "Unfold window"],
    "pool": ["MaxPool window", "Pool window mode", "Unpool window mode shape"],
    "random": [
        "Draw shape normal",
        "DrawIntegers shape",
        "Multinomial count replacement",
        "Permute size",
    ],
    "reduce": [
        "Extreme axes keepdims largest",
        "Mean axes keepdims",
        "MeanSquare axes keepdims root",
        "Prod axes keepdims",
        "Sum axes keepdims",
    ],
    "resample": ["Resample filter axes transposed"],
    "roi": ["RoiMax size points", "RoiPool size points", "RoiUnpool shape points"],
    "scan": ["Cumsum axis backwards"],
    "softmax": ["Softmax axis log", "SoftmaxBackward axis log"],
    "sort": ["Argsort descending"],
    "take": [
        "LastPlaces shape",
        "Nonzero count",
        "RowNumbers bounds blamed",
        "ScatterAdd shape",
        "Take axes",
    ],
    "views": ["Alias", "Broadcast shape", "Reshape shape", "Transpose axes"],
    "warp": ["Warp size border linear"],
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


def _both_names(entry: str) -> tuple[str, str]:
    """The name in files, and the one in the code."""
    return entry.partition("=")[0], entry.rpartition("=")[2]


def _classes() -> Iterator[tuple[str, type]]:
    for file, keys in _CLASSES.items():
        module = import_module(f"...ops.{file}", __package__)
        for name, *fields in map(str.split, keys):
            saved, in_code = _both_names(name)
            yield " ".join([saved, *fields]), getattr(module, in_code)


def _pointwise() -> dict[str, Pointwise]:
    ops = {f"{x.name}/{x.kind}": x for x in Pointwise.every}
    return {saved: ops[in_code] for saved, in_code in map(_both_names, _POINTWISE.split())}


OPS = _rows(dict(_classes()) | _pointwise())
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
