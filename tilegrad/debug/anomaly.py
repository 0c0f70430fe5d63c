"""`detect_anomaly`, which stops at the first value that is not finite."""

import linecache
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..engine.autodiff.onlooker import Onlooker
from ..engine.autodiff.tape import Node, _pull_back
from ..engine.caller import frames, is_ours
from ..engine.dispatch import Gradients, Op, is_recorded
from ..engine.tensor import Tensor, key_of, layout_of, memory_of
from ..interop.pytorch.program import Step
from ..nn import Module

_MOST_PLACES = 200_000  # far more ops than one step has


class _Place(NamedTuple):
    """Where an op was applied."""

    modules: list[Module]  # whose calls were under way, outermost first
    lines: list[str]
    in_backward: bool

    def __str__(self) -> str:
        text = ""
        if self.modules:
            outer, inner = self.modules[0], self.modules[-1]
            key = next((key for key, x in outer.named_modules() if x is inner), "")
            text = f"\n  in {key} ({inner._kind()})" if key else f"\n  in {inner._kind()}"
        return text + "".join(f"\n  at {line}" for line in self.lines)


def _here() -> _Place:
    modules, lines, in_backward, has_user = [], [], False, False
    for frame in frames():
        code = frame.f_code
        if code is Module.__call__.__code__:
            modules.append(frame.f_locals["self"])
        elif code is Step.run.__code__:  # the line of the PyTorch model that this step stands for
            lines.append(frame.f_locals["self"].origin.line)
        elif code is _pull_back.__code__:
            in_backward = True
        elif not has_user and not is_ours(frame):
            source = linecache.getline(code.co_filename, frame.f_lineno).strip()
            lines.append(f"{code.co_filename}:{frame.f_lineno}: {source}")
            has_user = True
    return _Place(modules[::-1], lines, in_backward)


def _non_finite(x: Any) -> dict[str, int]:
    """How many values of each kind that is not finite a tensor or a number holds."""
    if isinstance(x, Tensor) and layout_of(x).is_float:
        values = x.numpy().astype(np.float32)
    else:
        values = np.array(x if isinstance(x, float) else 0.0)
    if np.isfinite(values).all():
        return {}
    found = {"NaN": np.isnan(values), "inf": values == math.inf, "-inf": values == -math.inf}
    return {kind: int(mask.sum()) for kind, mask in found.items() if mask.any()}


def _counted(counts: dict[str, int], x: Tensor) -> str:
    return f"{' and '.join(f'{n} {kind}' for kind, n in counts.items())} in the shape {x.shape}"


def _name(op: Op) -> str:
    function = getattr(op, "function", None)
    return type(function).__name__ if hasattr(function, "backward") else op.name


class detect_anomaly(Onlooker):
    """Raises `FloatingPointError` at the first op whose result or gradient is not finite.

        with tilegrad.detect_anomaly():
            step(x, labels)

    The error names the op, its module and your line; for a gradient, those of the forward op.
    Traced functions run op by op in it, and every result is read, so it is slow. An infinity that
    the program wrote itself, as in a mask, may pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[int, _Place] = {}  # of the recorded ops, by their first output's key
        self._busy = False  # reading a tensor may take an op

    def record(self, op: Op, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        if self._busy:
            return
        place = _here()
        if outputs and is_recorded(*inputs):
            self._places[key_of(outputs[0])] = place
            if len(self._places) > _MOST_PLACES:
                self._places = dict(list(self._places.items())[_MOST_PLACES // 2 :])
        if place.in_backward:  # a rule may mask what its own ops give, so only its result counts
            return
        shown = {memory_of(x)[0] for x in inputs if isinstance(x, Tensor)}
        # Later outputs are statistics for backward, and a view holds nothing new.
        results = [y for y in outputs[:1] if memory_of(y)[0] not in shown]
        results += [inputs[position] for position in op.writes]
        self._busy = True
        try:
            for y in results:
                self._check(op, inputs, y, place)
        finally:
            self._busy = False

    def _check(self, op: Op, inputs: Sequence[Any], y: Tensor, place: _Place) -> None:
        if not (counts := _non_finite(y)):
            return
        given = [{} if i in op.writes else _non_finite(x) for i, x in enumerate(inputs)]
        is_written = any(isinstance(x, float) and math.isinf(x) for x in inputs)
        is_mask = counts.keys() == {"-inf"} and any("-inf" in kinds for kinds in given)
        if "NaN" not in counts and (is_written or is_mask):
            return
        causes = [
            f"\n  its input {i} already had {_counted(kinds, x)}"
            for i, (kinds, x) in enumerate(zip(given, inputs, strict=True))
            if kinds and isinstance(x, Tensor)
        ]
        raise FloatingPointError(f"{_name(op)} gave {_counted(counts, y)}{place}{''.join(causes)}")

    def note_gradients(self, node: Node, grads: Gradients) -> None:
        place = self._places.get(next(iter(node.output_keys), -1), "")
        self._busy = True
        try:
            for i, (key, grad) in enumerate(zip(node.input_keys, grads, strict=False)):
                if key is not None and grad is not None and (counts := _non_finite(grad)):
                    raise FloatingPointError(
                        f"the gradient of {_name(node.op)} for its input {i} has "
                        f"{_counted(counts, grad)}{place}"
                    )
        finally:
            self._busy = False
