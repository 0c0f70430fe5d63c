"""First and second derivatives of whole programs, against PyTorch's in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilegrad.functional as F
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import Function, GradManager, checkpoint

SHAPE = (3, 3)
ROWS = [2, 0, 2]
MASK = np.array([[1, 0, 1], [0, 0, 1], [0, 1, 0]], bool)


class Product(Function):
    def forward(self, a, b):
        self.save_for_backward(a, b)
        return a * b

    def backward(self, dy):
        a, b = self.saved_tensors
        return dy * b, dy * a


# Steps take `M`, which is either library, and two values. They keep the shape and tame the range.
PURE = {
    "add": lambda M, a, b: a + b,
    "mul": lambda M, a, b: M.sin(a) * b,
    "div": lambda M, a, b: a / (M.sin(b) + 2.0),
    "tanh": lambda M, a, b: M.tanh(a - b),
    "matmul": lambda M, a, b: M.sin(a) @ b * 0.5,
    "softmax": lambda M, a, b: M.softmax(a, 1) * b,
    "mean": lambda M, a, b: a * M.sin(b).mean(0),
    "sum": lambda M, a, b: a - M.sin(b.sum()),
    "transpose": lambda M, a, b: a.T,
    "reshape": lambda M, a, b: a.T.reshape(9).reshape(SHAPE),
    "broadcast": lambda M, a, b: M.broadcast_to(a[1], SHAPE),
    "slice": lambda M, a, b: a[:, 2:] * M.sin(b),
    "repeats": lambda M, a, b: a[ROWS],
    "mask": lambda M, a, b: a[MASK][1:] * M.sin(b),
    "detach": lambda M, a, b: M.sin(a.detach()) * b,
    "function": lambda M, a, b: (Product() if M is F else torch.mul)(M.sin(a), b),
    "checkpoint": lambda M, a, b: checkpoint(lambda x: M.sin(x) * b, a) if M is F else M.sin(a) * b,
}
WRITES = {
    "+=": lambda M, a, b: a.__iadd__(b),
    "*=": lambda M, a, b: a.__imul__(M.sin(b)),
    "row": lambda M, a, b: a.__setitem__(1, b[2]),
    "block": lambda M, a, b: a.__setitem__((slice(1, None), slice(None)), b[0]),
    "rows": lambda M, a, b: a.__setitem__([2, 0], b[:2]),
    "masked": lambda M, a, b: a.__setitem__(MASK, b.reshape(9)[:4]),
    "zeroed": lambda M, a, b: a.__setitem__(MASK, 0.0),
}

picks = st.integers(0, 20)
programs = st.lists(st.tuples(st.sampled_from([*PURE, *WRITES]), picks, picks), max_size=12)


def run(M, program, outputs, inputs):
    """Each step reads recent values, so some are shared and others are never used."""
    values = [x * 1.0 for x in inputs]
    for name, i, j in program:
        i, b = ~(i % len(values)), values[~(j % len(values))]
        if name in PURE:
            values.append(PURE[name](M, values[i], b))
        else:
            if M is torch:  # whose views would share the write
                values[i] = values[i].clone(memory_format=torch.contiguous_format)
            WRITES[name](M, values[i], b)
    return sum(M.sin(values[~(i % len(values))]).sum() for i in [0, *outputs])


def compare(f, arrays, tolerance):
    """Checks f's value, its gradients, and the gradients of their sum along drawn directions."""
    rng = np.random.default_rng(1)
    directions = [rng.uniform(-1, 1, a.shape).astype(np.float32) for a in arrays]

    xs = [Tensor(a) for a in arrays]
    with GradManager().attach(xs) as gm:
        y = f(F, xs) + sum((x * x).sum() for x in xs)  # so that both orders reach every input
        firsts = gm.grad(y, xs)
        gm.backward(firsts, directions)
    seconds = [x.grad for x in xs]
    xs = [Tensor(a) for a in arrays]
    with GradManager().attach(xs) as gm:  # unrecorded, backward takes the fused kernels
        gm.backward(f(F, xs) + sum((x * x).sum() for x in xs))

    ts = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    value = f(torch, ts) + sum((t * t).sum() for t in ts)
    slopes = torch.autograd.grad(value, ts, create_graph=True)
    curves = torch.autograd.grad(slopes, ts, [torch.tensor(d).double() for d in directions])

    ours = [y, *firsts, *(x.grad for x in xs), *seconds]
    for got, expected in zip(ours, [value, *slopes, *slopes, *curves], strict=True):
        expected = expected.detach().numpy()
        scale = max(1, np.abs(expected).max())
        np.testing.assert_allclose(got.numpy(), expected, rtol=0, atol=tolerance * scale)


def drawn(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


@given(programs, st.lists(picks, max_size=2), st.integers(0, 99))
@settings(max_examples=5 * settings().max_examples)
def test_a_random_program(program, outputs, seed):
    compare(lambda M, xs: run(M, program, outputs, xs), drawn(seed, SHAPE, SHAPE), 1e-4)


@pytest.mark.full
def test_a_convolutional_network():
    def f(M, xs):
        x, w, bias, scale, shift, head = xs
        N = F if M is F else torch.nn.functional
        x = N.batch_norm(N.conv2d(x, w, bias, 1, 1), None, None, scale, shift, True)
        x = N.avg_pool2d(N.max_pool2d(N.relu(x), 2), 2, 1)
        labels = Tensor([2, 0]) if M is F else torch.tensor([2, 0])
        return N.cross_entropy(N.linear(x.reshape(2, 16), head), labels)

    compare(f, drawn(0, (2, 4, 6, 6), (4, 4, 3, 3), 4, 4, 4, (3, 16)), 1e-4)


@pytest.mark.parametrize("order", [1, 2])
def test_a_loss_made_of_derivatives_trains(order):
    """A gradient penalty pulls the slope to 1, and a physics-informed loss the curvature."""
    net = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1))
    x = Tensor([[0.5], [0.75], [1.0]])
    gm, optimizer = GradManager().attach([x, *net.parameters()]), optim.Adam(net.parameters(), 0.05)
    losses = []
    for _ in range(150):
        with gm:
            y = net(x)
            for _ in range(order):
                y = gm.grad(y, x)
            losses.append(((y - 1.0) ** 2).mean())
            gm.backward(losses[-1])
        optimizer.step().clear_grad()
    assert losses[-1].item() < losses[0].item() / 20
