"""Mixed precision: float16 or bfloat16 arithmetic with float32 weights."""

import sys
from types import ModuleType

from .engine.autocast import autocast
from .engine.observers import observers
from .optim.scaler import GradScaler

__all__ = ["GradScaler", "autocast"]


class _Amp(ModuleType):
    @property
    def enabled(self) -> bool:
        """Whether this thread is under autocast. Setting it switches float16 on or off."""
        return observers.autocast is not None

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        if bool(enabled) != self.enabled:
            autocast(enabled).__enter__()


sys.modules[__name__].__class__ = _Amp
