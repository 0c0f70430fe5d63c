"""Data parallelism: each rank trains on a share of every batch, and all keep the same weights.

Start it with plain `python`. With no GPU, the ranks share the CPU.
"""

import argparse

import numpy as np

import tilegrad
import tilegrad.distributed as dist
import tilegrad.functional as F
from tilegrad import Tensor, data, nn, optim
from tilegrad.autodiff import GradManager
from tilegrad.jit import trace


def spirals(count):
    """Points on two arms that wind round each other."""
    rng = np.random.default_rng(0)
    radius, arm = rng.uniform(0.3, 2, count), rng.integers(0, 2, count)
    angle = 3 * radius + np.pi * arm + rng.normal(0, 0.2, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1), arm


def train(epochs):
    tilegrad.random.seed(dist.get_rank())
    model = nn.Sequential(
        *(nn.Linear(2, 64), nn.SyncBatchNorm(64), nn.ReLU()),
        *(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)),
    )
    dist.bcast_list_(model.parameters() + model.buffers())
    gm = GradManager().attach(model.parameters(), callbacks=dist.make_allreduce_cb("mean"))
    optimizer = optim.Adam(model.parameters(), lr=0.01)

    @trace(static=True)
    def step(x, labels):
        with gm:
            loss = F.cross_entropy(model(x), labels)
            gm.backward(loss)
        optimizer.step().clear_grad()
        return loss

    points, arms = spirals(2560)
    dataset = data.dataset.ArrayDataset(points[:2048], arms[:2048])
    sampler = data.RandomSampler(dataset, batch_size=64, drop_last=True)  # this rank's share
    for epoch in range(epochs):
        losses = [step(x, labels) for x, labels in data.DataLoader(dataset, sampler)]
        mean = F.distributed.all_reduce_sum(sum(losses) / len(losses)) / dist.get_world_size()
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {mean.item():.4f}")
    guesses = F.argmax(model.eval()(Tensor(points[2048:])), 1).numpy()
    return (guesses == arms[2048:]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="train for fewer epochs")
    args = parser.parse_args()
    device_type = "gpu" if tilegrad.get_device_count("gpu") >= args.ranks else "cpu"
    accuracies = dist.launcher(train, args.ranks, device_type=device_type)(3 if args.quick else 10)
    print("accuracy on each rank:", *(f"{accuracy:.1%}" for accuracy in accuracies))
    assert len(set(accuracies)) == 1, "the ranks have drifted apart"
    assert accuracies[0] > 0.9, "the network has not learnt the spirals"


if __name__ == "__main__":
    main()
