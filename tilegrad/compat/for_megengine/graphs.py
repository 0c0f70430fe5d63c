"""MegEngine's ways of saving, loading and walking a saved graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import jit

_TYPES = {"Input": "Host2DeviceCopy", "Constant": "ImmutableTensor", "Cast": "TypeCvt"}


# They name or tune the parts of MegEngine's own format, and change no result.
_IDLE = """keep_var_name keep_opr_name keep_param_name keep_opr_priority no_change_graph
enable_metadata enable_fuse_conv_bias_nonlinearity enable_fuse_conv_bias_with_z
enable_fuse_preprocess enable_fuse_grain"""


class trace(jit.trace):
    """tilegrad's, which also takes `record_only`, and the options of `dump` that only tune."""

    def __init__(self, *args: Any, record_only: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | ({"capture_as_const": True} if record_only else {}))

    def dump(self, *args: Any, append: bool = False, **kwargs: Any) -> Any:
        if append:
            raise NotImplementedError("dump: append=True is not supported: a file holds one graph")
        return super().dump(*args, **{k: v for k, v in kwargs.items() if k not in _IDLE.split()})


class LoadResult(NamedTuple):
    graph: jit.Graph
    output_vars_dict: dict[str, Any]
    output_vars_list: list[Any]


def load_graph(fpath: Any) -> LoadResult:
    """The graph, and its outputs by name and in order."""
    graph = jit.load_graph(fpath)
    return LoadResult(graph, {y.name: y for y in graph.outputs}, graph.outputs)


def load_and_inference(file: Any, inp_data_list: Sequence[Any]) -> list[np.ndarray]:
    """The outputs of a saved graph for these inputs."""
    result = jit.load_graph(file)(*inp_data_list)
    return [y.numpy() for y in (result if isinstance(result, tuple) else [result])]


def get_owner_opr_inputs(var: Any) -> list[Any]:
    """The inputs of the op that makes a value."""
    return list(var.owner.inputs)


def get_opr_type(opr: Any) -> str:
    """An op's type. Inputs, constants and casts have MegEngine's names."""
    return _TYPES.get(opr.type, str(opr.type))


def get_owner_opr_type(var: Any) -> str:
    """The type of the op that makes a value."""
    return get_opr_type(var.owner)


def get_oprs_seq(outputs: Sequence[Any], prune_reshape: bool = False) -> list[Any]:
    """The ops that the outputs depend on, each after those that it needs."""
    done: dict[Any, None] = {}
    pending = [y.owner for y in reversed(outputs)]
    while pending:
        needed = [x.owner for x in reversed(pending[-1].inputs) if x.owner not in done]
        if needed:
            pending += needed
        else:
            done[pending.pop()] = None
    return list(done)


TOOLS = (load_and_inference, get_owner_opr_inputs, get_opr_type, get_owner_opr_type, get_oprs_seq)
