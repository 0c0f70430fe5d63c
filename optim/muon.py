"""Muon, which makes each matrix's momentum nearly orthogonal before it steps along it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ..engine.ops.arguments import as_choice, as_count
from ..engine.ops.copies import astype
from ..engine.ops.join import stack, unstack
from ..engine.ops.optimizer import update
from ..engine.ops.pointwise import maximum, sqrt, square
from ..engine.tensor import Tensor
from ..kernels.optimizer import moving_average, sgd
from .fused import FusedOptimizer
from .optimizer import Group

# The factor of a step, by the matrix's rows and columns.
_SCALES: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def _orthogonalized(x: Tensor, group: Group) -> Tensor:
    """Newton-Schulz steps, which bring the singular values of (N, rows, columns) near 1."""
    if x.shape[1] > x.shape[2]:  # the smaller Gram matrix is cheaper
        return _orthogonalized(x.mT, group).mT
    a, b, c = map(float, group["ns_coefficients"])
    x = x / maximum(sqrt(square(x).sum((1, 2), True)), float(group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = (gram @ gram * c + gram * b) @ x + x * a
    return x


class Muon(FusedOptimizer):
    """m += (1 - momentum) * (g - m); p -= lr * (scale * orthogonalized(m) + weight_decay * p).

    It is for the matrices of hidden layers; a convolution's weight counts as (O, C * kh * kw). Give
    biases, norms, embeddings and the head to `AdamW`. With `nesterov`, m moves towards g once more
    before it is used. The scale is sqrt(max(1, rows / columns)), or 0.2 * sqrt(max(rows, columns))
    with `adjust_lr_fn="match_rms_adamw"`, which suits AdamW's learning rate.
    """

    _state_keys = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        iteration = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
        choices = {"nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, settings | iteration | choices)

    def _settings(self, group: Group) -> tuple[float, ...]:
        lr, decay, momentum, _ = self._not_negative(group, "lr", "weight_decay", "momentum", "eps")
        if momentum >= 1:
            raise ValueError(f"Muon: momentum must be below 1, got {momentum}")
        return lr, decay, 0.0, 0.0, 1 - momentum  # those of plain `sgd`, and the mean's rate

    def _form(self, group: Group) -> Any:
        names = ("nesterov", "ns_steps", "eps", "adjust_lr_fn")
        return *(group[name] for name in names), *group["ns_coefficients"]

    def _create_state(self, group: Group) -> None:
        as_count("Muon", "ns_steps", group["ns_steps"])
        as_choice("Muon", "adjust_lr_fn", group["adjust_lr_fn"] or "original", _SCALES)
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"Muon: needs three ns_coefficients, got {group['ns_coefficients']}")
        for p in group["params"]:
            if p.ndim < 2 or not p.size:
                raise ValueError(
                    f"Muon: takes matrices, got a parameter of shape {p.shape}: give it to AdamW"
                )
        super()._create_state(group)

    def _launch(
        self, group: Group, settings: Tensor, skip: Tensor | None, members: list[list[Tensor]]
    ) -> None:
        """Matrices of one shape share their products, and all share the two updates."""
        means, rate = [[mean] for _, mean in members], settings[-1]
        update(moving_average, rate, skip, means, 0, False, [p.grad for p, _ in members])
        alike: dict[tuple[int, int], list[list[Tensor]]] = {}
        for member in members:
            rows = len(member[0])
            alike.setdefault((rows, member[0].size // rows), []).append(member)
        scale = _SCALES[(group["adjust_lr_fn"] or "original").lower()]
        parameters, steps = [], []
        for shape, pairs in alike.items():
            x = stack([mean.reshape(shape) for _, mean in pairs])
            if group["nesterov"]:
                grads = astype(stack([p.grad.reshape(shape) for p, _ in pairs]), "float32")
                x = x + (grads - x) * rate
            directions = unstack(_orthogonalized(x, group) * scale(*shape))
            parameters += [[p] for p, _ in pairs]
            steps += [y.reshape(p.shape) for y, (p, _) in zip(directions, pairs, strict=True)]
        update(sgd, settings, skip, parameters, 0, False, steps)
