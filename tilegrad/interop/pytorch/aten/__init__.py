"""PyTorch's ATen ops in terms of ours, one family a file, all in one table."""

from . import arithmetic, choosing, creation, images, layers, losses, reductions, shapes  # noqa: F401
from .table import TABLE as TABLE
