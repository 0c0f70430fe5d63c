"""Runs a scenario eagerly and under a trace, and demands the same bits."""

from functools import partial, wraps

import numpy as np
import pytest

import tilegrad
from tilegrad.engine.nested import leaves
from tilegrad.jit import trace

MODES = {"default": {}, "symbolic": {"symbolic": True}, "static": {"static": True}}
each_mode = pytest.mark.parametrize("mode", MODES)
OPTIONS = MODES | {"checked": {"static": True, "check": 3}, "without_host": {"without_host": True}}


def bits(results):
    """NaNs are all alike."""
    arrays = [np.asarray(x) for x in leaves(results) if x is not None]
    return [
        (x.dtype, x.shape, np.where(x != x, np.zeros_like(x), x).tobytes(), (x != x).tobytes())
        for x in arrays
    ]


def compare(scenario, *modes):
    """`scenario(traced)` decorates its functions with `traced`. Counts the last mode's runs."""
    runs = []

    def counted(decorate, f):
        @wraps(f)
        def body(*args, **kwargs):
            note(None)
            return f(*args, **kwargs)

        return decorate(body)

    note, outcomes = runs.append, []
    for decorate in (lambda f: f, *(trace(**OPTIONS[mode]) for mode in modes)):
        tilegrad.random.seed(0)
        runs.clear()
        outcomes.append(bits(scenario(partial(counted, decorate))))
    assert outcomes[0], "the scenario returned nothing"
    for mode, outcome in zip(modes, outcomes[1:], strict=True):
        assert outcome == outcomes[0], mode
    return len(runs)


def kernels_of(f, *args):
    with tilegrad.profile() as profile:
        f(*args)
    return [launch.kernel for launch in profile.launches]
