"""Measures of a model's answers."""

from ..engine.ops.sort import topk_accuracy

__all__ = ["topk_accuracy"]
