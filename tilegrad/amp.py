"""Mixed precision: float16 or bfloat16 arithmetic with float32 weights."""

import sys
from collections.abc import Mapping
from types import MappingProxyType, ModuleType
from typing import Any

from .engine.autocast import autocast
from .engine.observers import observers
from .optim.scaler import GradScaler

__all__ = ["GradScaler", "autocast"]


def _dtype_setting(name: str) -> property:
    def read(amp: Any) -> str:
        return str(getattr(observers.autocast, name) if amp.enabled else amp._dtypes[name])

    def write(amp: Any, dtype: Any) -> None:
        dtypes = {x: getattr(amp, f"{x}_prec_dtype") for x in amp._dtypes} | {name: dtype}
        autocast(amp.enabled, *dtypes.values()).__enter__()
        amp._dtypes = dtypes

    return property(read, write, doc=f"The {name} precision that goes with `enabled`.")


class _Amp(ModuleType):
    _dtypes: Mapping[str, Any] = MappingProxyType({"low": "float16", "high": "float32"})
    low_prec_dtype, high_prec_dtype = map(_dtype_setting, _dtypes)

    @property
    def enabled(self) -> bool:
        """Whether this thread is under autocast. Setting it switches that on or off."""
        return observers.autocast is not None

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        if bool(enabled) != self.enabled:
            autocast(enabled, *self._dtypes.values()).__enter__()


sys.modules[__name__].__class__ = _Amp
