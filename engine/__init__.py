"""The autodiff engine: tensors, ops, the tape and the devices."""

from . import ops, tensor

tensor.bind_ops(ops)
