"""Small float32 cases of each kernel family. As a program, it runs them in the interpreter."""

import ctypes
import sys
from functools import partial

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor, optim
from tilegrad.autodiff import GradManager
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.kernels.bodies import alone
from tilegrad.kernels.plan import Buffer, Const, Multiple


def updated(optimizer, **options):
    def run(x, grad):
        p = Parameter(x)
        p.grad = grad
        optimizer([p], lr=0.1, **options).step().step()
        return x * 0 + p

    return run


# Each family's function, and the shapes of its operands.
FAMILIES = {
    "pointwise": (lambda x, y: F.relu(x.T * y) / F.exp(y), (7, 5), (7,)),
    "reduce": (lambda x: x.sum(0) + x.max(2).mean(), (3, 5, 7)),
    "matmul": (F.linear, (9, 21), (5, 21), (5,)),
    "conv": (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 2), (2, 4, 6, 5), (6, 2, 3, 3)),
    "pool": (lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1), (2, 3, 5, 6)),
    "batch_norm": (lambda x, w: F.batch_norm(x, weight=w, training=True), (4, 3, 2, 5), (3,)),
    "softmax": (lambda x: F.softmax(x, 1) + F.logsoftmax(x, 0), (5, 9)),
    "cross_entropy": (lambda x: F.cross_entropy(x, Tensor([1, 0, 3]), label_smooth=0.1), (3, 4)),
    "random": (lambda x: x * tilegrad.random.uniform(size=37), (37,)),
    "optimizer": (updated(optim.SGD, momentum=0.9), (5, 7), (5, 7)),
    "optimizer-adam": (updated(optim.AdamW), (5, 7), (5, 7)),
}


def results(family):
    """The family's value and its gradients, end to end."""
    function, *shapes = FAMILIES[family]
    rng = np.random.default_rng(0)
    tilegrad.random.seed(0)
    xs = [Tensor(rng.normal(size=shape)) for shape in shapes]
    with GradManager().attach(xs) as gm:
        y = function(*xs)
        gm.backward(y, rng.normal(size=y.shape))
    return np.concatenate([x.numpy().ravel() for x in (y, *(x.grad for x in xs)) if x is not None])


def interpreter_argument(value, slots):
    if isinstance(value, tuple):
        return tuple(interpreter_argument(item, slots) for item in value)
    if isinstance(value, Const | Multiple):
        return interpreter_argument(value.value, slots)
    if not isinstance(value, Buffer):
        return value
    if value.by_value:
        number = slots[value.slot]
        kind = tl.float32 if isinstance(number, float) else tl.int64
        return tl.tensor(TensorHandle(np.array([number], value.dtype), kind), kind)
    first = (ctypes.c_char * 8).from_address(slots[value.slot] + value.offset)
    return torch.frombuffer(first, dtype=getattr(torch, value.dtype.name), count=1)


class InterpreterDevice(CpuDevice):
    def load(self, plan, part):
        def run(slots):
            for launch in plan.launches:
                kinds = launch.kernel.fn.__annotations__
                constants = {k: x for k, x in launch.args.items() if kinds[k] is tl.constexpr}
                given = [launch.args[k] for k in launch.kernel.arg_names[1:] if k not in constants]
                args = interpreter_argument(tuple(given), slots)
                alone[launch.grid](args, partial(launch.kernel, **constants), tl.int32, "")

        return run


def supply_libdevice():
    """The interpreter has none."""

    def call(exact, x):
        return tl.tensor(TensorHandle(exact(x.handle.data), x.handle.dtype), x.type)

    for name in ("exp", "log", "log1p", "expm1", "tanh"):
        setattr(libdevice, name, partial(call, getattr(np, name)))


if __name__ == "__main__":
    supply_libdevice()
    tilegrad.set_default_device(InterpreterDevice())
    np.savez(sys.argv[1], **{family: results(family) for family in FAMILIES})
