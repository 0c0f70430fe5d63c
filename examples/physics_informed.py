"""A physics-informed network, which learns a damped spring's motion from its equation alone.

    u'' + 2·d·u' + w²·u = 0,  u(0) = 1,  u'(0) = 0

The loss holds the network's first and second derivatives, so training takes a third.
"""

import argparse

import numpy as np

import tilegrad
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager

DAMPING, FREQUENCY = 0.5, 4.0


class Spring(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def forward(self, t):
        # In this form, the initial conditions hold whatever the weights are.
        return 1.0 + t * t * self.body(4.0 * t - 2.0) * FREQUENCY


def exact(t):
    w = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(w * t) + DAMPING / w * np.sin(w * t))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    steps = 400 if parser.parse_args().quick else 2000
    tilegrad.random.seed(0)

    net = Spring()
    gm, optimizer = GradManager().attach(net.parameters()), optim.Adam(net.parameters(), 0.01)
    schedule = optim.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        t = tilegrad.random.uniform(0, 1, (64, 1))
        with gm:
            gm.attach(t)
            u = net(t)
            velocity = gm.grad(u, t)  # each row of u depends on its own t alone
            acceleration = gm.grad(velocity, t)
            residual = (acceleration + 2 * DAMPING * velocity) / FREQUENCY**2 + u
            loss = (residual**2).mean()
            gm.backward(loss)
        optimizer.step().clear_grad()
        schedule.step()
        if step % (steps // 5) == 0:
            print(f"step {step:4}  residual {loss:.2e}")

    times = np.linspace(0, 1, 64)[:, None]
    error = np.abs(net(Tensor(times)).numpy() - exact(times)).max()
    print(f"largest distance from the exact solution: {error:.4f}")
    assert error < 0.05, "the network did not find the solution"


if __name__ == "__main__":
    main()
