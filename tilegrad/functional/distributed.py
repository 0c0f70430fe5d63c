"""Functions that exchange tensors between ranks. Gradients flow back through all of them."""

from ..engine.distributed.batch_norm import sync_batch_norm as sync_batch_norm
from ..engine.distributed.collectives import (
    all_gather,
    all_reduce_max,
    all_reduce_min,
    all_reduce_sum,
    all_to_all,
    broadcast,
    gather,
    reduce_scatter_sum,
    reduce_sum,
    scatter,
)
from ..engine.distributed.remote import remote_recv, remote_send

__all__ = [
    "all_gather",
    "all_reduce_max",
    "all_reduce_min",
    "all_reduce_sum",
    "all_to_all",
    "broadcast",
    "gather",
    "reduce_scatter_sum",
    "reduce_sum",
    "remote_recv",
    "remote_send",
    "scatter",
]
