"""A write takes effect or says that it is lost, and a row costs one launch."""

import warnings

import numpy as np
import pytest

import tilegrad
import tilegrad.functional as F
from tilegrad import Parameter, Tensor, nn, optim
from tilegrad.autodiff import GradManager

from .jit.modes import compare, each_mode, kernels_of

LOST = [
    "weight.data[0] = 0",
    "weight.data.set_value(0)",
    "data = weight.data; data *= 0",
    "weight.detach()[0] = 0",
    "weight[0][1] = 0",
    "row = weight[0]; row.set_value(0)",
    "row = weight[0]; row[:] = 0",
    "for row in weight[:1]: row[...] = 0",
    "cache[0][1:3] = 0",
    "cache.T[0] = 0",
    "cache.reshape(-1)[0] = 0",
    "cache[0].set_value(0)",
    "nn.init.zeros_(cache[0])",
    "nn.init.zeros_(weight.T)",
    "nn.init.zeros_(weight.data)",
    "optim.update_ema([weight.data], [cache], 0.5)",
]
KEPT = [
    "weight[0] = 0",
    "weight[0] *= 0",
    "weight[:, 1:] -= 1",
    "cache[0, 1:3] = 0",
    "cache[0] += 1",
    "[cache][0][1] = 0",
    "row = cache[0]; row[1] = 0; cache[0] = row",
    "row = weight[0]; row[1] = 0; weight[0] = row",
    "weight[...] = 0",
    "cache.__setitem__(0, 0)",
    "layer.weight[0] = 0",
    "layer.weight.set_value(0)",
    "nn.init.zeros_(layer.weight)",
    "nn.init.zeros_(tensor=cache)",
]


def changes_something(statement):
    layer = nn.Embedding(2, 4)
    weight, cache = layer.weight, F.ones((2, 4))
    before = weight.tolist(), cache.tolist()
    scope = {"__name__": "user", "nn": nn, "optim": optim}
    exec(f"def write(layer, weight, cache):\n {statement}", scope)
    scope["write"](layer, weight, cache)
    return (weight.tolist(), cache.tolist()) != before


@pytest.mark.parametrize("statement", LOST)
def test_a_lost_write_warns_once_with_the_spelling_that_works(statement):
    with pytest.warns(UserWarning, match=r"this write is lost.*x\[i, j\] = value") as caught:
        assert not changes_something(statement)
    assert [w.filename for w in caught] == ["<string>"]


@pytest.mark.parametrize("statement", KEPT)
def test_a_write_that_takes_effect_is_silent(statement):
    with warnings.catch_warnings(action="error"):
        assert changes_something(statement)


def test_a_named_view_is_a_copy_that_may_be_edited_in_silence():
    boxes = Parameter(np.ones((2, 4)))
    with warnings.catch_warnings(action="error"):
        box = boxes[0]
        box[1] = 0
    assert box.tolist() == [1, 0, 1, 1]
    assert boxes.numpy().all()


def test_requires_grad_on_a_plain_tensor_warns():
    with pytest.warns(UserWarning, match=r"gm\.attach\(x\)"):
        Tensor(1.0).requires_grad = True
    (frozen := Tensor(1.0)).requires_grad = False
    with pytest.warns(UserWarning, match=r"gm\.attach\(x\)"):
        frozen.requires_grad = True
    GradManager().attach(attached := Tensor(1.0))
    with warnings.catch_warnings(action="error"):
        attached.requires_grad = Parameter(1.0, requires_grad=False).requires_grad = True


def test_a_parameter_that_no_manager_attached_is_named_once():
    unused, by_hand, frozen = Parameter(1.0), Parameter(1.0), Parameter(1.0, requires_grad=False)
    strays = Parameter(1.0, name="temperature"), Parameter(1.0)
    optimizer = optim.SGD([unused, by_hand, frozen, *strays], 0.1)
    GradManager().attach(unused)
    by_hand.grad = Tensor(1.0)
    with pytest.warns(UserWarning, match=r"temperature is never.*1 more.*gm\.attach") as caught:
        optimizer.step().clear_grad().step()
    assert len(caught) == 1


def on_device(index):
    return tuple(Tensor(i) if isinstance(i, np.ndarray) else i for i in index)


ONE, LAST = np.array(1, np.int32), np.array(-1, np.int32)
ROWS = [(1,), (ONE,), (LAST[None],), (slice(None), ONE), (LAST, slice(1, 3), ONE)]


@pytest.mark.parametrize("index", ROWS, ids=str)
def test_one_row_is_written_in_place_by_one_launch(index, each_device):
    expected = np.arange(3 * 4 * 700, dtype=np.float32).reshape(3, 4, 700)
    x, value, key = Tensor(expected), Tensor(-expected[index]), on_device(index)
    expected[index] *= -1
    before = tilegrad.get_allocated_memory()
    tilegrad.reset_max_memory_stats()
    assert len(kernels_of(x.__setitem__, key, value)) == 1
    assert tilegrad.get_max_allocated_memory() - before < expected.nbytes // 4
    assert (x.numpy() == expected).all()


@pytest.mark.parametrize("kind", [Tensor, Parameter])
def test_no_alias_sees_a_row_written(kind):
    x = kind(np.arange(6.0).reshape(3, 2))
    alias = x.T
    x[Tensor(0)] = x[2]
    x[1:] = x[:2]  # which overlap
    assert (x.tolist(), alias.tolist()) == ([[4, 5], [4, 5], [2, 3]], [[0, 2, 4], [1, 3, 5]])


@pytest.mark.parametrize("row", [3, -4])
def test_a_row_out_of_range_is_not_written(row, each_device):
    x = Tensor(np.zeros((3, 2800)))
    x[Tensor(row)] = Tensor(np.ones(2800))
    with pytest.raises(IndexError, match="out of range"):
        x.numpy()
    assert not x.numpy().any()


@each_mode
def test_a_traced_function_fills_a_cache_row_by_row(mode):
    def scenario(traced):
        cache, seen = F.zeros((6, 4)), []

        @traced
        def append(position, row):
            cache[position] = row
            return cache.sum()

        for i in range(6):
            seen += append(Tensor(i), F.ones(4) * i), cache.detach() if i == 3 else None
        cache.set_value(F.ones((7, 4)))  # it is no Parameter, so it may still change its shape
        return seen, append(Tensor(6), F.zeros(4)), cache

    assert compare(scenario, mode) == (2 if mode == "static" else 7)


def test_no_cache_is_taken():
    assert Tensor(2.0, no_cache=True).item() == Parameter(2.0, no_cache=True).item() == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda n: F.zeros((2**40, n >> 40)),
        lambda n: F.zeros((0, n)),
        lambda n: F.broadcast_to(F.ones(4), (n, 4)).sum(),
        lambda n: F.arange(n),
        lambda n: F.one_hot(Tensor([1]), n),
    ],
)
def test_a_shape_past_all_memory_is_refused_by_its_size(make):
    with pytest.raises((MemoryError, OverflowError), match=r"limit of 2\*\*63|not fit in int32"):
        make(2**80)
    assert F.ones(1).item() == 1
