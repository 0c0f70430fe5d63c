"""Non-maximum suppression of boxes that are sorted by falling score.

Boxes are settled in stages. All of a stage's overlaps are found at once, as bits. Only the walk
over those bits is sequential, and it stays in the registers of one warp.
"""

import triton
import triton.language as tl

from . import scalar
from .dtypes import bool_, int32
from .plan import Buffer, Plan, writes
from .pointwise import plan_dense

_BITS = tl.constexpr(32)
_STAGE = tl.constexpr(32 * 32)


@triton.jit
def load_boxes(boxes: tl.tensor, number: tl.tensor, inside: tl.tensor) -> tl.tuple:
    corners: tl.tuple = ()
    for i in tl.static_range(4):
        corners = corners + (tl.load(boxes + 4 * number + i, inside, other=0).to(tl.float32),)
    return corners


@triton.jit
def overlap(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The intersection over the union."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0)
    height = tl.maximum(tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]), 0)
    areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return scalar.div(width * height, areas - width * height)


@writes("rivals", "beaten")
@triton.jit
def find_rivals(
    program: tl.tensor,
    rivals: tl.tensor,
    beaten: tl.tensor,
    boxes: tl.tensor,
    keep: tl.tensor,
    threshold: tl.tensor,
    first: tl.tensor,
) -> None:
    """One program per box: whether an earlier stage beats it, and who in its own stage would."""
    place = program
    box = load_boxes(boxes, first + place, place >= 0)
    word, bit = tl.arange(0, _BITS), tl.arange(0, _BITS)[None, :]
    lanes = word[:, None] * _BITS + bit
    lost = tl.zeros((_BITS, _BITS), tl.int32)
    for start in range(0, first, _STAGE):
        kept = tl.load(keep + start + lanes) != 0
        close = overlap(box, load_boxes(boxes, start + lanes, kept)) > threshold
        lost |= (kept & close).to(tl.int32)
    tl.store(beaten + place, tl.max(lost))
    close = overlap(box, load_boxes(boxes, first + lanes, lanes < place)) > threshold
    bits = (close & (lanes < place)).to(tl.int32) << bit
    tl.store(rivals + place * _BITS + word, tl.sum(bits, 1))


@writes("keep")
@triton.jit
def settle(
    program: tl.tensor,
    keep: tl.tensor,
    rivals: tl.tensor,
    beaten: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
) -> None:
    """Keeps each box of a stage unless one of its rivals was kept."""
    word = tl.arange(0, _BITS)
    kept = tl.zeros((_BITS,), tl.int32)
    for place in range(count):
        met = (tl.load(rivals + place * _BITS + word) & kept) != 0
        stays = (tl.max(met.to(tl.int32)) | tl.load(beaten + place)) == 0
        kept |= tl.where(stays & (word == place // _BITS), 1 << tl.cast(place % _BITS, tl.int32), 0)
        tl.store(keep + first + place, stays)


def plan_nms(plan: Plan, boxes: Buffer, threshold: Buffer) -> Buffer:
    """Which of the (N, 4) boxes are kept, as bools."""
    boxes, total, stage = plan_dense(plan, boxes), boxes.shape[0], _STAGE.value
    keep = plan.empty((total,), bool_)
    rivals, beaten = plan.empty((stage, _BITS.value), int32), plan.empty((stage,), int32)
    for first in range(0, total, stage):
        count = min(stage, total - first)
        plan.launch(find_rivals, count, rivals, beaten, boxes, keep, threshold, first)
        plan.launch(settle, 1, keep, rivals, beaten, first, count, warps=1)
    return keep
