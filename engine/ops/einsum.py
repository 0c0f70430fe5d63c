"""`einsum` and `dot`, which come down to views, sums and matrix products."""

import math
import re
from typing import Any

from ...kernels.dtypes import FLOATS, working_dtype
from ...kernels.layout import broadcast_shapes
from ..tensor import Tensor
from .arguments import tensor_argument
from .copies import astype
from .creation import arange
from .matmul import matmul
from .reduce import sum
from .views import broadcast_to, reshape, transpose

# An axis is named by its letter. Those of an ellipsis are numbered from its end: -2, -1.
Labels = list[Any]
Term = tuple[Tensor, Labels]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(text: str, unnamed: int) -> Labels:
    """`unnamed` is the number of axes that an ellipsis stands for."""
    if not (match := _TERM.fullmatch(text)):
        raise ValueError(f"einsum: {text!r} is not letters with at most one ellipsis")
    return [*match[1], *range(-unnamed if match[2] else 0, 0), *match[3]]


def _parse(equation: str, operands: list[Tensor]) -> tuple[list[Term], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ValueError(f"einsum: {equation!r} needs {len(texts)} operands, got {len(operands)}")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        terms.append((x, _labels(text, x.ndim - len(text.replace("...", "")))))
        if len(terms[-1][1]) != x.ndim:
            raise ValueError(f"einsum: {text!r} does not fit the shape {x.shape}")
    used = [label for _, labels in terms for label in labels]
    if not arrow:
        right = "..." + "".join(sorted(x for x in used if type(x) is str and used.count(x) == 1))
    output = _labels(right, len({label for label in used if type(label) is int}))
    if len(set(output) & set(used)) != len(output):
        raise ValueError(f"einsum: the result's letters must be distinct and used: {equation!r}")
    return terms, output


def _arranged(term: Term, *groups: Labels) -> Tensor:
    """With one axis for each group of labels."""
    x, labels = term
    axes = [[labels.index(label) for label in group] for group in groups]
    moved = transpose(x, [axis for group in axes for axis in group])
    return reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in axes])


def _simplified(term: Term, needed: Labels) -> Term:
    """Takes the diagonals of repeated labels, and sums over the labels that are not needed."""
    x, labels = term
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [axis for axis, label in enumerate(labels) if label == repeated[0]]
        rest = [axis for axis in range(x.ndim) if axis not in axes]
        index = arange(x.shape[axes[0]], device=x.device)
        x = transpose(x, axes + rest)[(index,) * len(axes)]
        labels = [repeated[0], *(labels[axis] for axis in rest)]
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return sum(x, summed) if summed else x, [label for label in labels if label in needed]


def _product(a: Term, b: Term, needed: Labels, sizes: dict[Any, int]) -> Term:
    a, b = _simplified(a, needed + b[1]), _simplified(b, needed + a[1])
    batch = [label for label in a[1] if label in b[1] and label in needed]
    inner = [label for label in a[1] if label in b[1] and label not in needed]
    rows, columns = ([x for x in own[1] if x not in other[1]] for own, other in ((a, b), (b, a)))
    left, right = _arranged(a, batch, rows, inner), _arranged(b, batch, inner, columns)
    if inner and left.dtype == right.dtype and left.dtype in FLOATS:
        result = matmul(left, right)
    else:
        result = sum(left[..., None] * right[:, None], 2) if inner else left * right
    labels = batch + rows + columns
    return reshape(result, [sizes[label] for label in labels]), labels


def einsum(equation: str, *operands: Any) -> Tensor:
    """Einstein's summation, such as `einsum("bij,bjk->bik", a, b)`, as in NumPy and PyTorch.

    Operands are multiplied from left to right. Integers that are summed take the dtype of `sum`.

    Each letter names an axis. The result has those after the arrow, and is summed over the others.

    >>> F.einsum("ij,kj->ik", F.ones((5, 7)), F.ones((3, 7))).shape
    (5, 3)
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum: the equation must be a string, got a {type(equation).__name__}")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    terms, output = _parse(equation, [tensor_argument(x, operands[0]) for x in operands])
    sizes: dict[Any, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            blamed = f"einsum: {'...' if type(label) is int else label} in {equation!r}"
            (sizes[label],) = broadcast_shapes(blamed, (size,), (sizes.get(label, 1),))
    if len(output) < len(sizes):  # or narrow products would wrap round before their wide sum
        terms = [
            (x if x.dtype in FLOATS else astype(x, working_dtype(x.dtype)), labels)
            for x, labels in terms
        ]
    terms = [(broadcast_to(x, [sizes[label] for label in labels]), labels) for x, labels in terms]
    result = terms[0]
    for i, term in enumerate(terms[1:], 2):
        later = [label for _, labels in terms[i:] for label in labels]
        result = _product(result, term, output + later, sizes)
    return _arranged(_simplified(result, output), *([label] for label in output))


def dot(inp1: Tensor, inp2: Tensor) -> Tensor:
    """The inner product of two vectors of one length, with the shape ()."""
    a, b = tensor_argument(inp1, inp2), tensor_argument(inp2, inp1)
    if a.ndim > 1 or b.ndim > 1 or a.size != b.size:
        raise ValueError(f"dot: needs two vectors of one length, got {a.shape} and {b.shape}")
    return einsum("i,i", reshape(a, a.size), reshape(b, b.size))
