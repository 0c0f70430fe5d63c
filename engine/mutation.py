"""Who else holds a storage, and what happens before it is written."""

from .tensor import Tensor


def is_state(x: Tensor) -> bool:
    return x._pinned


def make_state(x: Tensor) -> Tensor:
    """Makes `x` the only holder of its memory, which it then keeps for life."""
    x._claim()
    return x


def relocate(x: Tensor, value: Tensor) -> None:
    """Gives `x` another dtype, device or order in memory. State then owns its new memory too."""
    was_state, x._pinned = x._pinned, False
    x._hold(value)
    if was_state:
        make_state(x)
