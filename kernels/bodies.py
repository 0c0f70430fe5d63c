"""The kernels that are really launched. Every other one is a body, which these run.

A body takes its program's number as its first argument, and `plan.writes` marks what it stores to.
"""

import triton
import triton.language as tl

# The compiled function takes its bodies' names, which NVIDIA's profilers then show.
_named = triton.jit(repr=lambda specialization: specialization.constants["NAME"])


@_named
def alone(arguments: tl.tuple, BODY: tl.constexpr, INDEX: tl.constexpr, NAME: tl.constexpr) -> None:
    """The number is as wide as the sizes: 64 bits only in launches that need them."""
    BODY(tl.program_id(0).to(INDEX), *arguments)
