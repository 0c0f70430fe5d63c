"""`DataLoader` and `Collator`."""

import io
import multiprocessing
import os
import random
import signal
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest

import tilegrad
from tilegrad.data import Collator, DataLoader, Infinite, RandomSampler, SequentialSampler
from tilegrad.data.dataset import ArrayDataset


def noisy_loader(workers=0, wrap=lambda sampler: sampler):
    sampler = wrap(RandomSampler(range(10), 3))
    return DataLoader(
        range(10), sampler, lambda i: (i, np.random.rand(), random.random()), None, workers
    )


def failing(fail, **options):
    return DataLoader(range(6), transform=lambda i: fail() if i == 3 else i, **options)


def through_a_file(state):
    tilegrad.save(state, file := io.BytesIO())
    return tilegrad.load(io.BytesIO(file.getvalue()))


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 2, 5])
def test_batches_come_in_the_samplers_order(workers):
    dataset = ArrayDataset(x := np.arange(15, dtype=np.uint8).reshape(5, 3), np.arange(5))
    loader = DataLoader(dataset, SequentialSampler(dataset, 2), num_workers=workers)
    np.testing.assert_equal(list(loader), [(x[:2], [0, 1]), (x[2:4], [2, 3]), (x[4:], [4])])
    assert (len(loader), next(iter(loader))[0].dtype) == (3, np.uint8)


def test_random_transforms_do_not_depend_on_the_workers():
    runs = []
    for workers in (0, 1, 3):
        tilegrad.random.seed(1)
        loader = noisy_loader(workers)
        runs.append(np.hstack([*loader, *loader]).tolist())
    assert runs[0] == runs[1] == runs[2]
    assert len({*runs[0][1], *runs[0][2]}) == 40


def test_the_global_generators_are_left_as_they_were():
    before = np.random.get_state(), random.getstate()
    list(noisy_loader())
    np.testing.assert_equal((np.random.get_state(), random.getstate()), before)


def test_workers_work_ahead():
    third = multiprocessing.Event()
    batches = iter(
        DataLoader(range(9), transform=lambda i: (i == 2 and third.set()) or i, num_workers=2)
    )
    assert next(batches) == [0]
    assert third.wait(60)


def test_large_tasks_and_batches_do_not_block_each_other():
    loader = DataLoader(range(10**6), [list(range(0, 10**6, 10))] * 3, num_workers=1)
    assert [len(batch) for batch in loader] == [100_000] * 3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [0, 2, 4, None])
def test_a_loaded_loader_goes_on(workers, taken):
    first, second = noisy_loader(workers), noisy_loader(workers)
    next(iter(first))  # a pass that is given up counts too
    batches = iter(first)
    list(islice(batches, taken))
    second.load_state_dict(through_a_file(first.state_dict()))
    rest = [] if taken is None else list(second)
    np.testing.assert_equal([rest, list(second)], [list(batches), list(first)])


def test_an_endless_loader_goes_on():
    first, second = noisy_loader(2, Infinite), noisy_loader(0, Infinite)
    batches = iter(first)
    list(islice(batches, 7))
    second.load_state_dict(first.state_dict())
    np.testing.assert_equal(list(islice(second, 6)), list(islice(batches, 6)))


def test_a_workers_exception_comes_in_its_turn_with_its_traceback():
    seen = []
    with pytest.raises(KeyError, match=r"(?s)'absent'.*worker.*test_loader\.py"):
        seen.extend(failing(lambda: {}["absent"], num_workers=2))
    assert seen == [0, 1, 2]


class Unpicklable(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "options", "error", "message"),
    [
        (lambda: throw(Unpicklable(1, 2)), {}, RuntimeError, "Unpicklable: 1 and 2"),
        (lambda: signal.raise_signal(signal.SIGKILL), {}, RuntimeError, "ended by signal 9"),
        (lambda: os._exit(3), {}, RuntimeError, "ended with 3"),
        (signal.pause, {"timeout": 0.2}, TimeoutError, r"no batch in 0\.2 seconds"),
        (lambda: next(iter([])), {}, RuntimeError, "StopIteration"),
        (lambda: next(iter([])), {"num_workers": 0}, RuntimeError, "StopIteration"),
    ],
)
def test_a_failing_worker_is_reported(fail, options, error, message):
    with pytest.raises(error, match=message):
        list(failing(fail, **{"num_workers": 2} | options))


def test_a_dead_worker_is_noticed_while_its_child_holds_the_pipe():
    waits, releases = os.pipe()

    def leave_a_child():
        if not os.fork():
            os.close(releases)
            os.read(waits, 1)
        os._exit(3)

    try:
        with pytest.raises(RuntimeError, match="ended with 3"):
            list(failing(leave_a_child, num_workers=1, timeout=30))
    finally:
        os.close(releases)
        os.close(waits)


def test_the_collator_keeps_the_structure():
    Pair = namedtuple("Pair", "x y")
    samples = [
        {"pair": Pair(np.full(2, i), i), "rest": [str(i), tilegrad.Tensor(i)]} for i in (1, 2)
    ]
    batch = Collator().apply(samples)
    np.testing.assert_equal(batch["pair"]._asdict(), {"x": [[1, 1], [2, 2]], "y": [1, 2]})
    np.testing.assert_equal(batch["rest"], (["1", "2"], [1, 2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Collator().apply([np.ones(2), np.ones(3)]), "different shapes"),
        (lambda: Collator().apply([(1,), (1, 2)]), r"different lengths: \[1, 2\]"),
        (lambda: Collator().apply([1, None]), "cannot make a batch of NoneType"),
        (lambda: DataLoader(iter([])), "needs __getitem__ and __len__"),
        (lambda: DataLoader("ab", 32), r"such as RandomSampler\(dataset, batch_size\), got 32"),
        (lambda: DataLoader("ab", transform=[abs]), "Compose joins several"),
        (lambda: DataLoader("ab", num_workers=-1), "num_workers must be"),
        (lambda: DataLoader("ab").load_state_dict({}), "not a DataLoader's state"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        call()
