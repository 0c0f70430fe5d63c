"""Buckets that repeat go without headers, and a rank that strays from them is still named."""

import os
import re
import time
from datetime import timedelta

import numpy as np
import pytest

from tilegrad import Parameter
from tilegrad import distributed as dist
from tilegrad.autodiff import GradManager
from tilegrad.engine.distributed import agreement
from tilegrad.engine.distributed.groups import the_world
from tilegrad.engine.distributed.point_to_point import PointToPoint


def stepping():
    weights = [Parameter(np.ones(size)) for size in (3, 5, 200_000)]
    gm = GradManager().attach(weights, dist.make_allreduce_cb("sum"))

    def step(reached=3):
        with gm:
            gm.backward([w * (dist.get_rank() + 1.0) for w in weights[:reached]])
        return weights[0].grad.tolist()[0]

    return step


def test_steps_that_repeat_send_no_header(ranks):
    def work():
        step, sent, send = stepping(), [], PointToPoint.send

        def headers_of(*calls):
            sent.clear()
            for call in calls:
                call()
            return len(sent)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PointToPoint, "send", lambda *args: sent.append(args) or send(*args))
            patch.setattr(agreement, "MEMORY", 10**9)
            assert headers_of(step, step)
            assert not headers_of(*[step] * 5)
            # A slow rank makes the others say where they are, which must upset nothing later.
            time.sleep(1.2 * (dist.get_rank() == 1))
            assert not headers_of(step)
            assert headers_of(dist.group_barrier, lambda: step(2), step)
            patch.setattr(agreement, "MEMORY", 4)
            assert headers_of(*[step] * 5)
        return step()

    assert ranks(work) == [6 * 16] * 3


def test_ranks_that_disagree_on_mean_and_sum_are_named(ranks):
    def work():
        weight = Parameter(np.ones(3))
        callback = dist.make_allreduce_cb("mean" if dist.get_rank() == 1 else "sum")
        words = "rank 0 is in .* to a sum.* but rank 1 is in .* to a mean"
        with GradManager().attach(weight, callback) as gm, pytest.raises(ValueError, match=words):
            gm.backward(weight * 2.0)
        with pytest.raises(ValueError, match=words):
            callback(weight, weight)
        return weight.grad

    assert ranks(work) == [None] * 3


def times_out(step):
    if dist.get_rank() == 1:
        time.sleep(600)
    world = the_world("test")
    world.p2p._timeout = 1
    for backend in world.transport._backends.values():
        backend.set_timeout(timedelta(seconds=1))
    step()


def on_rank_1(fault):
    return lambda step: fault(step) if dist.get_rank() == 1 else step()


STRAYED = r"the ranks do not match: rank 1 is in {}.*, but rank [02] has gone on"
FAULTS = {
    "barrier": (on_rank_1(lambda _: dist.group_barrier()), STRAYED.format("group_barrier")),
    "other gradients": (on_rank_1(lambda step: step(2)), STRAYED.format("the all-reduce of 2")),
    "fewer steps": (on_rank_1(lambda _: None), "rank 1 has finished"),
    "killed": (on_rank_1(lambda _: os.kill(os.getpid(), 9)), "^rank 1 was killed"),
    "hangs": (times_out, "rank 1 has not taken part"),
}


@pytest.mark.parametrize(
    "kind", [x if x == "barrier" else pytest.param(x, marks=pytest.mark.full) for x in FAULTS]
)
def test_a_rank_that_strays_from_steps_that_repeat_is_named(kind):
    fault, words = FAULTS[kind]

    @dist.launcher(n_gpus=3, device_type="cpu")
    def main():
        step = stepping()
        for _ in range(4):
            step()
        fault(step)

    with pytest.raises(RuntimeError, match=re.compile(words, re.DOTALL)):
        main()


def test_a_gradient_through_a_rank_that_was_not_recording_is_refused(ranks):
    def work():
        weight = Parameter(np.ones(3))
        if dist.get_rank() == 2:
            return dist.functional.all_reduce_sum(weight).tolist()
        with GradManager().attach(weight) as gm:
            total = dist.functional.all_reduce_sum(weight)
            with pytest.raises(RuntimeError, match="rank 2 was not recording"):
                gm.backward(total)
        return total.tolist()

    assert ranks(work) == [[3, 3, 3]] * 3
