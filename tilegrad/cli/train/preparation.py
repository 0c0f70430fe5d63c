"""How samples become a network's input, and its output an answer. A checkpoint keeps this."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ... import Tensor
from ... import functional as F
from ...data.columns import Column
from ...engine.ops.pointwise import same

_CHUNK = 1 << 22  # values that are in float64 at a time


def _chunks(x: np.ndarray) -> list[slice]:
    rows = max(1, _CHUNK // math.prod(x.shape[1:]))
    return [slice(start, start + rows) for start in range(0, len(x), rows)]


def measure(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and 1 / deviation, without gaps: of each column, or of images as a whole."""
    axis = 0 if x.ndim == 2 else None
    count = np.maximum(sum((x[rows] == x[rows]).sum(axis) for rows in _chunks(x)), 1)
    # Summed from zero, large values that lie close together would lose their differences.
    least = np.nan_to_num(np.fmin.reduce(x, axis).astype(np.float64))
    mean = least + sum(np.nansum(x[rows] - least, axis) for rows in _chunks(x)) / count
    spread = sum(np.nansum(np.square(x[rows] - mean), axis) for rows in _chunks(x)) / count
    return np.asarray(mean), np.asarray(1 / np.where(spread > 1e-60, np.sqrt(spread), 1))


@dataclass
class Preparation:
    """A sample has `shape`, and is scaled to `(x - mean) * scale`."""

    shape: tuple[int, ...]
    mean: np.ndarray
    scale: np.ndarray
    classes: list[str] = field(default_factory=list)  # none for regression
    target: str = "label"
    target_mean: float = 0.0
    target_scale: float = 1.0
    columns: list[Column] = field(default_factory=list)  # of a table, also those left out

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Preparation":
        return replace(cls(**state), columns=[Column(**column) for column in state["columns"]])

    @property
    def used_columns(self) -> list[Column]:
        return [column for column in self.columns if column.is_used]

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (len(self._features),) if self.columns else self.shape

    @cached_property
    def _features(self) -> list[tuple[int, float, bool]]:
        """For each input: its column, the value that sets it, and whether it is a number."""
        features: list[tuple[int, float, bool]] = []
        for place, column in enumerate(self.used_columns):
            features += [(place, code, False) for code in range(len(column.categories))]
            features += [(place, 0, True)] * (not column.categories)
            features += [(place, math.nan, False)] * bool(column.gaps)
        return features

    def for_device(self, x: np.ndarray) -> np.ndarray:
        """Bytes stay bytes, in a quarter of the room. Others are centred, and then rounded."""
        if x.dtype == np.uint8:
            return x
        out, precision = np.empty(x.shape, np.float32), self.mean.dtype
        for rows in _chunks(x):
            out[rows] = (x[rows].astype(precision) - self.mean) * self.scale
        return out


class Features:
    """The device's part of a preparation."""

    def __init__(self, preparation: Preparation) -> None:
        self._mean, self._scale = Tensor(preparation.mean), Tensor(preparation.scale)
        self._table = [Tensor(list(part)) for part in zip(*preparation._features, strict=True)]

    def __call__(self, x: Tensor, scaled: bool = True) -> Tensor:
        """The network's input, from what `for_device` gave, or from samples not `scaled`."""
        if x.dtype == np.uint8 or not scaled:
            x = (x - self._mean) * self._scale
        if not self._table:
            return x
        columns, codes, is_number = self._table
        x = x[:, columns]
        return F.where(is_number, F.where(x == x, x, 0.0), same(x, codes))  # 0 is now the mean
