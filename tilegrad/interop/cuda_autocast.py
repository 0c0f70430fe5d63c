"""Autocast for "cuda" while the CPU stands in for a GPU.

The CPU's autocast converts the ops' inputs. CUDA's is switched along with it, since that is what
`torch.is_autocast_enabled()`, `custom_fwd` and `custom_bwd` ask about.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.amp import autocast_mode

_init, _enter, _exit = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__
_cast = autocast_mode._cast


def _switch_cuda(enabled: bool, dtype: Any) -> tuple[bool, Any]:
    """Returns the setting that it replaces."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)
    return before


def _init_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    self.stands_for_gpu = device_type == "cuda"
    if self.stands_for_gpu:
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    _init(self, device_type, dtype, *args, **kwargs)


def _enter_both(self: Any) -> Any:
    if getattr(self, "stands_for_gpu", False):
        self.cuda_before = _switch_cuda(self._enabled, self.fast_dtype)
    return _enter(self)


def _exit_both(self: Any, *error: Any) -> Any:
    if before := vars(self).pop("cuda_before", None):
        _switch_cuda(*before)
    return _exit(self, *error)


def _cast_on_cpu(value: Any, device_type: str, dtype: Any) -> Any:
    return _cast(value, "cpu" if device_type == "cuda" else device_type, dtype)


@contextmanager
def cuda_autocast() -> Iterator[None]:
    methods = patch.multiple(
        torch.autocast, __init__=_init_on_cpu, __enter__=_enter_both, __exit__=_exit_both
    )
    with methods, patch.object(autocast_mode, "_cast", _cast_on_cpu):
        yield
