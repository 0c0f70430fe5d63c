"""Tracing, which fuses a function's ops and replays them with one launch, and saved graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..checkpoint import File
from ..engine.jit.traced import Traced, exclude_from_trace
from ..engine.jit.tracer import TraceError
from ..engine.jit.tuning.tuner import USUAL_SECONDS
from .log import Log
from .saved import DumpInfo, Graph, dump, load_graph

__all__ = ["Graph", "TraceError", "exclude_from_trace", "load_graph", "trace"]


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
    ) -> None:
        if not callable(function):
            raise TypeError(f"trace: needs a function, got {function!r}: name the other arguments")
        if not isinstance(opt_level, int | None) or (opt_level or 0) < 0:
            raise ValueError(f"trace: opt_level must be 0 or more, got {opt_level!r}")
        if not isinstance(tune, int | float) or not 0 <= tune <= math.inf:
            raise ValueError(f"trace: tune must be True, False or some seconds, got {tune!r}")
        seconds = USUAL_SECONDS if tune is True else float(tune)
        new_log = Log if capture_as_const else None
        super().__init__(function, symbolic, profiling, opt_level or 0, static, new_log, seconds)

    def dump(
        self,
        file: File,
        arg_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        optimize_for_inference: bool = True,
        enable_io16xc32: bool = False,
    ) -> DumpInfo:
        """Saves the last call's ops, with the weights as they are now, for `load_graph`.

        `optimize_for_inference` folds constants and batch norm. `enable_io16xc32` stores float32
        weights and inner values as float16. The result has `nr_opr`, `inputs` and `outputs`.
        """
        if not self._new_log:
            raise TraceError("dump needs a trace with capture_as_const=True")
        if not self._log:
            raise TraceError("dump needs the traced function to have been called")
        listing = self._log.listing(arg_names, output_names, self._programs.opt_level)
        return dump(listing, file, optimize_for_inference, enable_io16xc32)
