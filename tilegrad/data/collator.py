"""`Collator`, which makes a batch from samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.conversion import on_host


class Collator:
    """Stacks arrays and numbers along a new first axis, inside any tuples, lists and dicts.

    Strings come as a list. For samples of different sizes, override `apply`.
    """

    def apply(self, inputs: Sequence[Any]) -> Any:
        """The batch for a list of samples."""
        return _stacked(inputs)


def _stacked(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, str | bytes):
        return list(samples)
    if isinstance(first, Mapping | Sequence) and len(counts := {len(x) for x in samples}) > 1:
        raise ValueError(f"Collator: the samples have different lengths: {sorted(counts)}")
    if isinstance(first, Mapping):
        return {key: _stacked([x[key] for x in samples]) for key in first}
    if isinstance(first, Sequence):
        fields = [_stacked(field) for field in zip(*samples, strict=True)]
        return getattr(first, "_make", tuple)(fields)  # a named tuple is made by `_make`
    arrays = [on_host(x) for x in samples]
    if len(shapes := {x.shape for x in arrays}) > 1:
        raise ValueError(
            f"Collator: the samples have different shapes, {shapes.pop()} and {shapes.pop()}: "
            "crop or pad them, or pass a collator of your own"
        )
    if (batch := np.array(arrays)).dtype == object:
        odd = next(x for x, array in zip(samples, arrays, strict=True) if array.dtype == object)
        raise TypeError(f"Collator: cannot make a batch of {type(odd).__name__}")
    return batch
