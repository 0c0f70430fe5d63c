"""A Function with Triton kernels of its own: the Snake activation, x + sin²(a·x) / a.

It is checked against the same formula in plain ops, and then fits a periodic signal.
"""

import argparse

import numpy as np
import triton
import triton.language as tl

import tilegrad
import tilegrad.functional as F
from tilegrad import Out, Tensor, launch, nn, optim
from tilegrad.autodiff import Function, GradManager, grad

BLOCK = 1024


@triton.jit
def snake(x_start, y_start, a, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_start + index, index < size, other=0)
    wave = tl.sin(a * x)
    tl.store(y_start + index, x + wave * wave / a, index < size)


@triton.jit
def snake_backward(x_start, dy_start, dx_start, a, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_start + index, index < size, other=0)
    dy = tl.load(dy_start + index, index < size, other=0)
    tl.store(dx_start + index, dy * (1 + tl.sin(2 * a * x)), index < size)


class Snake(Function):
    """One launch each way, where plain ops take five forward."""

    def __init__(self, a):
        self.a = a

    def forward(self, x):
        self.save_for_backward(x)
        return self.run(snake, x)

    def backward(self, dy):
        return self.run(snake_backward, *self.saved_tensors, dy)

    def run(self, kernel, x, *others):
        grid = (triton.cdiv(x.size, BLOCK),)
        (out,) = launch(
            kernel, grid, x, *others, Out(x.shape, x.dtype), self.a, x.size, BLOCK=BLOCK
        )
        return out


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out, self.snake = nn.Linear(1, 64), nn.Linear(64, 1), Snake(2.0)

    def forward(self, x):
        return self.out(self.snake(self.hidden(x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    steps = 300 if parser.parse_args().quick else 2000
    tilegrad.random.seed(0)

    x = Tensor(np.linspace(-3, 3, 256)[:, None])
    fused = grad(lambda x: Snake(2.0)(x).sum())(x)
    plain = grad(lambda x: (x + F.sin(2.0 * x) ** 2 / 2.0).sum())(x)
    np.testing.assert_allclose(fused.numpy(), plain.numpy(), atol=1e-4)
    print("the kernel's gradient matches that of plain ops")

    net, signal = Net(), F.sin(3.0 * x)
    gm, optimizer = GradManager().attach(net.parameters()), optim.Adam(net.parameters(), 0.01)
    for step in range(1, steps + 1):
        with gm:
            loss = F.square_loss(net(x), signal)
            gm.backward(loss)
        optimizer.step().clear_grad()
        if step % (steps // 5) == 0:
            print(f"step {step:4}  loss {loss:.2e}")
    assert loss < 0.01, "the network did not fit the signal"


if __name__ == "__main__":
    main()
