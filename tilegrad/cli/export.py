"""`tilegrad export`: a trained network, with its scaling, in a file for other programs."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import Tensor
from .. import functional as F
from ..engine.jit.export.saved import is_onnx
from ..jit import TraceError, trace
from ..nn import Module
from .errors import UserError, blaming_the_input, reporting
from .text import show
from .train import options
from .train.folder import check_spares
from .train.language import CONTEXT, text_logits
from .train.networks import blaming_the_model, output_of
from .train.preparation import Features, Preparation
from .trained import add_run_arguments, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("file", type=options.path, metavar="FILE", help="*.onnx or *.safetensors")


def _whole(network: Module, preparation: Preparation) -> Callable[[Tensor], list[Tensor]]:
    """From samples in the files' own units to answers."""
    features = Features(preparation)

    def answer(x: Tensor) -> list[Tensor]:
        y = output_of(network, features(x, scaled=False), (preparation.outputs,))
        if preparation.classes:
            return [y, F.softmax(y, 1)]
        return [y / preparation.target_scale + preparation.target_mean]

    return answer


def _metadata(preparation: Preparation) -> dict[str, str]:
    columns = [
        {"name": x.name, "kind": x.kind} | ({"categories": x.categories} if x.categories else {})
        for x in preparation.used_columns
    ]
    found = {"classes": preparation.classes, "columns": columns}
    return {key: json.dumps(value) for key, value in found.items() if value}


def run(args: argparse.Namespace) -> int:
    is_graph = args.file.suffix == ".safetensors" and args.file.stem != "checkpoint"
    if not (is_onnx(args.file) or is_graph):
        raise UserError(f"cannot export to {args.file}: name it model.onnx or model.safetensors")
    with blaming_the_input():
        settings, network, preparation = open_run(args, "export")
    check_spares(args.file, settings.files)
    if preparation:
        function: Any = _whole(network, preparation)
        x, names = F.zeros((2, *preparation.shape)), ["logits", "probabilities"]
        names = names if preparation.classes else ["value"]
    else:
        function = partial(text_logits, network)
        x, names = F.zeros((2, CONTEXT), "int32"), ["logits"]
    metadata = _metadata(preparation) if preparation and not is_graph else None
    with blaming_the_input(), blaming_the_model(settings.model), reporting("write", args.file):
        try:
            (traced := trace(function, capture_as_const=True))(x)
            traced.dump(args.file, ["input"], names, free_batch=True, metadata=metadata)
        except TraceError as error:
            raise UserError(str(error).removesuffix(": pass free_batch=False")) from None
    shape = ", ".join(map(str, ("batch", *x.shape[1:])))
    show(f"wrote {args.file}: input ({shape}) of {x.dtype} -> {', '.join(names)}")
    if preparation and preparation.columns:
        show("the input's columns: " + ", ".join(x.name for x in preparation.used_columns))
    if preparation and any(column.categories for column in preparation.columns):
        where = "under `columns` in the metadata" if metadata else "below"
        show(f"a category is its place in the list {where}, and a gap is NaN")
        if not metadata:  # a saved graph has no room for it
            show(_metadata(preparation)["columns"])
    return 0
