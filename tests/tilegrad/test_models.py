"""The reference workloads train as PyTorch's do, on every device."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.torch_models import TWINS
from bench.training import Training
from tilegrad import Tensor

from ..devices import default_device, simulated


def small_batch(name):
    return 4 if name == "gpt" else 16


@pytest.mark.gpu
@pytest.mark.parametrize("name", TWINS)
def test_ten_steps_follow_pytorch(name):
    """A ReLU that flips in float32 grows into another trajectory, in PyTorch's float32 too.

    So the rate is low, and each weight's move is compared after the first step.
    """
    ours = Training(name, batch_size=small_batch(name), lr=0.001)
    network, make_optimizer = TWINS[name]
    twin, start = network().double(), ours.model.state_dict()
    twin.load_state_dict(twin.state_dict() | {key: torch.tensor(x) for key, x in start.items()})
    optimizer = make_optimizer(twin.parameters(), 0.001)
    for step, (x, labels) in enumerate(map(ours.batch, range(10))):
        logits = twin(torch.tensor(x).double()).flatten(0, -2)
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels).flatten())
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        loss = ours.step(Tensor(x), Tensor(labels))
        assert loss.item() == pytest.approx(expected.item(), 1e-3 if name == "resnet" else 1e-4)
        for key, value in ours.model.state_dict().items() if step == 0 else ():
            exact = twin.state_dict()[key].numpy()
            assert np.linalg.norm(value - exact) <= 0.05 * np.linalg.norm(exact - start[key]), key


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        if function.overloadpacket.__name__ == "copy_":
            assert args[0].dtype == args[1].dtype == torch.uint8
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", TWINS)
def test_torch_computes_nothing(name):
    with TorchCalls() as calls:
        assert np.isfinite(Training(name, small_batch(name)).losses(2)).all()
        Tensor(np.zeros(100_003 + len(name) + ord(name[0])))  # a size of which none is spare
    assert calls.names <= {"empty", "copy_", "slice", "lift_fresh", "detach"}


@pytest.mark.parametrize("chip", ["sm_90", "sm_89"])
@pytest.mark.parametrize("name", ["xor", "mlp", "cnn"])
def test_a_simulated_gpu_gives_the_cpus_losses(name, chip):
    with default_device("cpu"):
        expected = Training(name).losses(3)
    with default_device(simulated(f"sim:{chip}")):
        np.testing.assert_allclose(Training(name).losses(3), expected, rtol=1e-4)
