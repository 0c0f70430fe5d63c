"""Gradients."""

from .engine.autodiff.checkpoint import checkpoint
from .engine.autodiff.function import Function
from .engine.autodiff.manager import Grad, GradManager
from .engine.autodiff.tape import no_grad
from .engine.autodiff.transforms import grad, value_and_grad

__all__ = ["Function", "Grad", "GradManager", "checkpoint", "grad", "no_grad", "value_and_grad"]
