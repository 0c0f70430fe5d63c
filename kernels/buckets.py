"""Packs many gradients into one float32 bucket, so that one collective carries them all."""

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl

from .dtypes import float32
from .layout import VECTOR_BYTES, Layout
from .many import batches, is_whole, own_block, plan_like, select
from .plan import Buffer, Plan, writes
from .target import cdiv

# Each tensor starts on a multiple of this many elements, so that loads from it stay wide.
_ALIGNMENT = VECTOR_BYTES // float32.itemsize


@writes("targets")
@triton.jit
def pack_blocks(
    program: tl.tensor,
    sources: tl.tuple,
    targets: tl.tuple,
    sizes: tl.tuple,
    firsts: tl.tuple,
    factor: tl.tensor,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program scales one block into the bucket. A tensor's last clears the gap after it."""
    index, size = own_block(program, sizes, firsts, BLOCK)
    source = select(program, sources, firsts) + index
    target = select(program, targets, firsts) + index
    if is_whole(program, sizes, firsts, BLOCK):
        tl.store(target, tl.load(source).to(tl.float32) * factor)
    else:
        x = tl.load(source, index < size, other=0).to(tl.float32)
        tl.store(target, x * factor, index < tl.cdiv(size, ALIGNMENT) * ALIGNMENT)


def _stretches(layouts: Sequence[Layout]) -> list[range]:
    ends = itertools.accumulate(cdiv(x.size, _ALIGNMENT) * _ALIGNMENT for x in layouts)
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def plan_pack(plan: Plan, factor: Buffer, *tensors: Buffer, layouts: Sequence[Layout]) -> Buffer:
    """A bucket with each tensor times `factor`, its elements in the order of its dense layout."""
    stretches = _stretches(layouts)
    bucket = plan.empty((stretches[-1].stop,), float32)
    dense = [plan_like(plan, x, Buffer(x.slot, y)) for x, y in zip(tensors, layouts, strict=True)]
    targets = [bucket.slice(0, stretch) for stretch in stretches]
    for batch in batches(dense):
        ends = batch.of(dense), batch.of(targets)
        batch.launch(plan, pack_blocks, *ends, factor=factor, ALIGNMENT=_ALIGNMENT)
    return bucket


def plan_unpack(plan: Plan, bucket: Buffer, layouts: Sequence[Layout]) -> tuple[Buffer, ...]:
    """Views of the tensors in a bucket."""
    pairs = zip(layouts, _stretches(layouts), strict=True)
    return tuple(bucket.view(x.shape, x.strides, stretch.start) for x, stretch in pairs)
