"""`trace`, as users see it: its options, and `dump`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..files import File
from .export.batch import probe
from .export.capture import listing_of
from .export.saved import DumpInfo, dump, is_onnx
from .traced import Options, Traced
from .tracer import TraceError
from .tuning.tuner import USUAL_SECONDS


class trace(Traced):
    """Makes a function's ops run together: fused, in one arena, and on a GPU as one CUDA graph.

        @trace(static=True)
        def step(x, labels):
            with gm:
                loss = F.cross_entropy(model(x), labels)
                gm.backward(loss)
            optimizer.step().clear_grad()
            return loss

    The results have the bits of eager ones, unless `opt_level` is 1 or more. The body runs on every
    call, and may read values unless `symbolic` is set. With `static`, it is skipped once recorded.
    `capture_as_const` allows `dump`, and `profiling` allows `get_profile`. `symbolic_shape` has no
    effect, since any new shape is followed. Set `enabled = False` to run the function eagerly.

    `check=N` runs a static body again on every Nth call, and raises `TraceError` if it would now
    record something else. `without_host` is MegEngine's word for `static`.

    `tune=True` times other tiles for its products before they first run, for about a minute at
    most, or for `tune` seconds. The winners are kept on disk, and the process then uses them.
    """

    def __new__(cls, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        return partial(cls, **kwargs) if function is None else super().__new__(cls)

    def __init__(
        self,
        function: Any = None,
        symbolic: bool = False,
        capture_as_const: bool = False,
        profiling: bool = False,
        opt_level: int | None = 0,
        symbolic_shape: bool = True,
        static: bool = False,
        tune: bool | float = False,
        check: int = 0,
        without_host: bool = False,
    ) -> None:
        if not callable(function):
            raise TypeError(f"trace: needs a function, got {function!r}: name the other arguments")
        if not isinstance(opt_level, int | None) or (opt_level or 0) < 0:
            raise ValueError(f"trace: opt_level must be 0 or more, got {opt_level!r}")
        if not isinstance(tune, int | float) or not 0 <= tune <= math.inf:
            raise ValueError(f"trace: tune must be True, False or some seconds, got {tune!r}")
        seconds = USUAL_SECONDS if tune is True else float(tune)
        if not isinstance(check, int) or check < 0:
            raise ValueError(f"trace: check must be a count of calls, got {check!r}")
        static = static or without_host
        if check and not static:
            raise ValueError("trace: check is for static=True, since the body runs anyway without")
        settings = capture_as_const, profiling, opt_level or 0, seconds, check
        super().__init__(function, Options(symbolic, static, *settings))

    def dump(
        self,
        file: File,
        arg_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        optimize_for_inference: bool = True,
        enable_io16xc32: bool = False,
        free_batch: bool | Sequence[str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> DumpInfo:
        """Saves the last call's ops, with the weights as they are now, for `load_graph`.

        A file whose name ends in `.onnx` is written as ONNX, with `metadata` as its properties.
        `optimize_for_inference` folds constants and batch norm. `enable_io16xc32` stores float32
        weights and inner values as float16. The result has `nr_opr`, `inputs` and `outputs`.

        `free_batch`, the default for ONNX, lets the first axis have any size: that of the first
        argument and of those as long, or of those that it names. The function is then called three
        more times, on zeros.
        """
        if not self._options.keeps_ops:
            raise TraceError("dump needs a trace with capture_as_const=True")
        if not self._call:
            raise TraceError("dump needs the traced function to have been called")
        if metadata and not is_onnx(file):
            raise ValueError("dump: only an ONNX file takes metadata")
        settings = arg_names, output_names
        probes = {0: listing_of(self, *settings)}
        if is_onnx(file) if free_batch is None else free_batch:
            probes = probe(self, probes[0], free_batch, settings) or probes
        return dump(probes, file, optimize_for_inference, enable_io16xc32, dict(metadata or {}))
