"""Packs many gradients into one float32 bucket, so that one collective carries them all."""

import itertools
from collections.abc import Sequence

from . import scalar
from .dtypes import float32
from .gradients import map_blocks
from .layout import VECTOR_BYTES, Layout
from .many import batches, plan_like
from .plan import Buffer, Plan
from .target import cdiv

# Each tensor starts on a multiple of this many elements, so that loads from it stay wide.
_ALIGNMENT = VECTOR_BYTES // float32.itemsize


def _stretches(layouts: Sequence[Layout]) -> list[range]:
    ends = itertools.accumulate(cdiv(x.size, _ALIGNMENT) * _ALIGNMENT for x in layouts)
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def plan_pack(plan: Plan, factor: Buffer, *tensors: Buffer, layouts: Sequence[Layout]) -> Buffer:
    """A bucket with each tensor times `factor`, its elements in the order of its dense layout."""
    stretches = _stretches(layouts)
    bucket = plan.empty((stretches[-1].stop,), float32)
    dense = [plan_like(plan, x, Buffer(x.slot, y)) for x, y in zip(tensors, layouts, strict=True)]
    targets = [bucket.slice(0, stretch) for stretch in stretches]
    scaling = {"FUNCTION": scalar.mul, "PAD_TO": _ALIGNMENT}  # which clears the gaps
    for batch in batches(dense):
        ends = batch.of(dense), batch.of(targets)
        batch.launch(plan, map_blocks, *ends, numbers=(factor,), **scaling)
    return bucket


def plan_unpack(plan: Plan, bucket: Buffer, layouts: Sequence[Layout]) -> tuple[Buffer, ...]:
    """Views of the tensors in a bucket."""
    pairs = zip(layouts, _stretches(layouts), strict=True)
    return tuple(bucket.view(x.shape, x.strides, stretch.start) for x, stretch in pairs)
