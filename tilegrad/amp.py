"""Mixed precision: float16 or bfloat16 arithmetic with float32 weights."""

from .engine.autocast import autocast
from .optim.scaler import GradScaler

__all__ = ["GradScaler", "autocast"]
