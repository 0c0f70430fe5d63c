"""Gradients."""

from .engine.autodiff.manager import GradManager

__all__ = ["GradManager"]
