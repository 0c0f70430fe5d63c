"""`check_kernel`, a property test in one line."""

from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from ..engine.device.cpu.checks import checked
from ..engine.tensor import Tensor
from ..interop.values import is_tensor, widened
from .compare import assert_agree, host_copies
from .dropin import cpu_unless_gpu


def _for_reference(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.numpy() if x.dtype.kind in "iub" else x.numpy().astype(np.float64)
    return widened(x) if is_tensor(x) else x


def check_kernel(
    f: Callable[..., Any],
    reference: Callable[..., Any],
    *arguments: st.SearchStrategy[Any],
    examples: int = 25,
    tolerance: float | None = None,
) -> None:
    """Tests `f`, which launches a kernel, against `reference` on drawn arguments, in checked mode.

        check_kernel(softmax, lambda x: x.softmax(1), torch_arrays(shapes(2, 2, 1), "float16"))

    `reference` gets copies in float64: torch's of torch tensors, and NumPy's of tilegrad's. A float
    may be off by `tolerance` of its size plus that of the result's median size: by default 1e-4
    in float32, 4 ulp in 16 bits and 1 in float8. With no GPU it runs under `triton_cpu`.
    """
    if not arguments or not all(isinstance(x, st.SearchStrategy) for x in arguments):
        raise TypeError("check_kernel: needs a strategy for each argument, such as torch_arrays()")

    @settings(
        max_examples=examples,
        deadline=None,  # an example may compile
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.differing_executors],
        report_multiple_bugs=False,
    )
    @given(st.tuples(*arguments))
    def agrees(drawn: tuple[Any, ...]) -> None:
        for i, x in enumerate(drawn):
            if is_tensor(x) or isinstance(x, Tensor):
                strides = x.stride() if is_tensor(x) else x.strides
                note(f"argument {i}: shape {tuple(x.shape)}, strides {strides}, {x.dtype}")
        wanted = host_copies(reference(*map(_for_reference, drawn)))
        assert_agree(host_copies(f(*drawn)), wanted, tolerance)

    with cpu_unless_gpu(), checked():
        agrees()
