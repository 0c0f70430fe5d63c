"""PyTorch's ATen ops in terms of ours, one family a file, all in one table."""

from . import arithmetic, choosing, creation, images, layers, losses, reductions, shapes
from .table import TABLE

__all__ = [
    "TABLE",
    "arithmetic",
    "choosing",
    "creation",
    "images",
    "layers",
    "losses",
    "reductions",
    "shapes",
]
