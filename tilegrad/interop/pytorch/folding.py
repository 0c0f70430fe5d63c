"""Computes once what a model makes anew from constants in every call, such as a causal mask."""

from typing import Any

import numpy as np

from ... import functional as F
from ...engine.autocast import autocast
from ...engine.mutation import make_state
from ...engine.tensor import Tensor, memory_of
from .program import Slot, Step

_MOST_ELEMENTS = 1 << 22  # of a result that is worth keeping


def _is_causal(mask: Any) -> bool:
    if not isinstance(mask, Tensor) or mask.ndim < 2 or min(mask.shape[-2:]) < 2:
        return False
    sees = np.tri(*mask.shape[-2:], dtype=np.bool_)
    causal = sees if mask.dtype.kind == "b" else np.where(sees, 0.0, -np.inf)
    return bool((mask.numpy() == causal).all())


@autocast(False)
def fold_constants(steps: list[Step], constants: dict[int, Tensor]) -> list[Step]:
    """Moves such results to `constants`. Views of them stay steps, which launch nothing."""
    known: Any = dict(constants)
    kept = []
    for step in steps:
        if step.function is F.scaled_dot_product_attention and len(step.args) > 3:
            mask = step.args[3]
            if isinstance(mask, Slot) and _is_causal(known.get(mask.index)):
                step.args[3:] = None, (*step.args[4:5], 0.0)[0], True
        if step.function and step.is_repeatable and all(x.index in known for x in step.reads):
            step.run(None, known)
            y = known[step.result.index]
            if isinstance(y, Tensor) and not memory_of(y)[0].is_state:
                if y.size <= _MOST_ELEMENTS:
                    make_state(y)
                    constants[step.result.index] = y
                    continue
                del known[step.result.index]
        kept.append(step)
    return kept
