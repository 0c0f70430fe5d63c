"""An exponential moving average of weights."""

from collections.abc import Iterable

from ..engine.device.base import Device
from ..engine.mutation import warn_if_lost
from ..engine.ops.arguments import check_floats, check_probability, tensor_list
from ..engine.ops.copies import as_tensor
from ..engine.ops.optimizer import update
from ..engine.tensor import Tensor
from ..kernels.dtypes import float32
from ..kernels.optimizer import moving_average


def update_ema(
    averages: Tensor | Iterable[Tensor], tensors: Tensor | Iterable[Tensor], decay: float | Tensor
) -> None:
    """`average += (1 - decay) * (tensor - average)` for each pair, in place and 64 to a launch.

    Each average has its tensor's shape and device, and keeps that shape from then on. A `decay`
    that changes between the calls of a static trace is a tensor of one element.

    >>> average = Tensor([0.0, 4.0])
    >>> optim.update_ema([average], [Tensor([4.0, 8.0])], decay=0.75)
    >>> average.tolist()
    [1.0, 5.0]
    """
    averages, tensors = tensor_list("update_ema", averages), tensor_list("update_ema", tensors)
    if len(averages) != len(tensors):
        raise ValueError(f"update_ema: got {len(averages)} averages for {len(tensors)} tensors")
    if len({*averages} - {*tensors}) < len(averages):
        raise ValueError("update_ema: each average must be a tensor of its own, as Tensor(x) is")
    if not isinstance(decay, Tensor):
        check_probability("update_ema", "decay", decay := float(decay))
    elif decay.size != 1:
        raise ValueError(f"update_ema: decay must be one number, got the shape {decay.shape}")
    pairs: dict[Device, list[tuple[Tensor, Tensor]]] = {}
    for average, x in zip(averages, tensors, strict=True):
        check_floats("update_ema", average=average)
        warn_if_lost(average, whole=True)
        if (average.shape, average.device) != (x.shape, x.device):
            raise ValueError(
                f"update_ema: a tensor of shape {x.shape} on {x.device} has an average of shape "
                f"{average.shape} on {average.device}"
            )
        pairs.setdefault(x.device, []).append((average, x))
    for device, here in pairs.items():
        rate = 1 - (as_tensor(decay, float32, device) if isinstance(decay, Tensor) else decay)
        update(moving_average, rate, None, [[a] for a, _ in here], 0, False, [x for _, x in here])
