"""Makes a captured list of steps launch no more than the same model written by hand."""

import operator
from typing import Any

from ... import functional as F
from ...engine.ops.attention import attention
from ...engine.ops.copies import assign
from ...engine.tensor import Tensor, layout_of, memory_of
from ...kernels.dtypes import int32
from .aten import TABLE, arithmetic, layers
from .program import Slot, Step

# Those through which a gradient flows unchanged, if they turn out to launch nothing.
_VIEW_NAMES = """
    alias cat chunk flatten permute reshape select slice split squeeze to.dtype transpose unbind
    unflatten unsqueeze
"""
_VIEWS = {operator.getitem, *(TABLE[name] for name in _VIEW_NAMES.split())}


def without_dead(steps: list[Step], results: list[Slot]) -> list[Step]:
    needed, kept = set(results), []
    for step in reversed(steps):
        if step.result in needed or step.has_effect:
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def count_in_batch_norm(steps: list[Step]) -> list[Step]:
    """A layer adds 1 to its count of batches just before it normalises. One launch can do both."""
    merged, counting = set(), (arithmetic.add, assign, layers.batch_norm)
    for add, write, norm in zip(steps, steps[1:], steps[2:], strict=False):
        if (add.function, write.function, norm.function) != counting:
            continue
        count, total = write.args
        is_count = (add.args, add.kwargs, add.result, add.dtype) == ([count, 1], {}, total, int32)
        _, _, _, mean, _, training, *_ = norm.args
        if is_count and training and mean and add.origin.calls == norm.origin.calls:
            norm.kwargs["count"] = count
            merged.add(write)
    return [step for step in steps if step not in merged]


def pack_attention(steps: list[Step]) -> list[Step]:
    """Queries, keys and values that are cut from one tensor can share one gradient."""
    makers = {step.result: step for step in steps}

    def sources(x: Slot) -> list[Slot]:
        step = makers.get(x)
        if step is None or step.function not in _VIEWS or not step.origin.recorded:
            return [x]
        first = step.args[0]
        return [x, *sources(first[-1] if isinstance(first, list) else first)]

    for step in steps:
        if step.function is F.scaled_dot_product_attention:
            q, k, v = (sources(x) for x in step.args[:3])
            if shared := [x for x in q[1:] if x.flows and x in k and x in v]:
                step.function, step.args = _packed_attention, [shared[0], *step.args]
    return steps


def _stacked(source: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """`source` as the stack of the three, if they are equal thirds of its memory."""
    storages, (start, q_at, k_at, v_at) = zip(*map(memory_of, (source, q, k, v)), strict=True)
    gap, layout = k_at - q_at, layout_of(source)
    if not (
        len(set(storages)) == 1
        and (q.shape, q.strides) == (k.shape, k.strides) == (v.shape, v.strides)
        and (q_at, v_at) == (start, k_at + gap)
        and layout.is_dense
        and source.size == 3 * q.size > 0
    ):
        return None
    shape, strides = (3, *q.shape), (gap // q.dtype.itemsize, *q.strides)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stack = F.transpose(source, layout.order).reshape([shape[axis] for axis in order])
    stack = F.transpose(stack, [order.index(axis) for axis in range(len(shape))])
    return stack if stack.strides == strides else None


def _packed_attention(
    source: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    stack = _stacked(source, q, k, v)
    if stack is None:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, **options)
    return attention([stack], mask, dropout_p, is_causal, options.get("scale"))
