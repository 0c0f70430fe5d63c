"""`tilegrad train`: trains a reference network to classify."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import functional as F
from .. import nn, random
from ..autodiff import GradManager
from ..data.files import Split, read_digits, read_splits
from ..engine.device import get_default_device, set_default_device
from ..engine.tensor import Tensor
from ..models import WORKLOADS
from .errors import UserError, blaming_the_input

# With no --epochs, a small data set is passed over until about this many steps are made.
_ENOUGH_STEPS = 400
# Small data sets are soon learnt by heart. On the digits, this is worth a point of accuracy.
_LABEL_SMOOTH = 0.1


def _at_least(least: float, kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, got {text}")
        return value

    return number


def add_parser(commands: Any) -> None:
    summary = "train a classifier and report its test accuracy"
    parser = commands.add_parser("train", help=summary, description=summary)
    option = parser.add_argument
    option("--model", choices=list(WORKLOADS), default="mlp", help="the network (default: mlp)")
    option("--data", type=Path, help="a folder of IDX files, or an .npz (default: the UCI digits)")
    option("--epochs", type=_at_least(1, int), help="default: 3, or more for a small data set")
    option("--batch-size", type=_at_least(1, int), help="default: the model's")
    option("--lr", type=_at_least(0, float), help="the peak learning rate (default: the model's)")
    option(
        "--seed", type=_at_least(0, int), default=0, help="for weights and data order (default: 0)"
    )
    option("--device", help="cpu, gpu0, ... (default: a GPU if there is one)")
    option("--json", action="store_true", help="end the output with a line of JSON")
    parser.set_defaults(run=run)


class _Batches:
    """Puts samples on the device, scaled so that the training set has mean 0 and deviation 1."""

    def __init__(self, train: Split) -> None:
        # Images are scaled as a whole. The columns of a table each have their own units.
        axis = 0 if train.x.ndim == 2 else None
        sample = train.x[:: max(1, len(train.x) // 10_000)].astype(np.float64)
        deviation = sample.std(axis)
        self.mean = sample.mean(axis).astype(np.float32)
        self.scale = (1 / np.where(deviation > 0, deviation, 1)).astype(np.float32)

    def __call__(self, split: Split, rows: Any) -> tuple[Tensor, Tensor]:
        return Tensor((split.x[rows].astype(np.float32) - self.mean) * self.scale), Tensor(
            split.y[rows]
        )


def _accuracy(model: nn.Module, test: Split, batches: _Batches, size: int) -> float:
    model.eval()
    right = 0
    for start in range(0, len(test.y), size):
        x, labels = batches(test, slice(start, start + size))
        right += (F.argmax(model(x), 1) == labels).sum().item()
    return right / len(test.y)


def _learning_rate(step: int, steps: int, peak: float) -> float:
    """A short linear rise, then half a cosine down to zero."""
    return peak * min(1, (step + 1) / (0.03 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    workload = WORKLOADS[args.model]
    with blaming_the_input():
        train, test = read_splits(args.data) if args.data else read_digits()
        set_default_device(args.device or "xpux")
        random.seed(args.seed)
        shape, classes = train.x.shape[1:], int(train.y.max()) + 1
        model = workload.network(shape, classes)
    device = get_default_device().describe()
    size = min(args.batch_size or workload.batch_size, len(train.y))
    per_epoch = len(train.y) // size  # a last, smaller batch would unsettle batch norm
    epochs = args.epochs or min(max(3, _ENOUGH_STEPS // per_epoch), 100)
    peak = workload.lr if args.lr is None else args.lr
    print(f"device: {device}")
    counts = f"{len(train.y):,} training and {len(test.y):,} test samples"
    print(f"data: {counts} of {shape}, {classes} classes")
    print(
        f"model: {args.model}, {sum(p.size for p in model.parameters()):,} parameters", flush=True
    )

    optimizer = workload.optimizer(model.parameters(), lr=peak)
    gm = GradManager().attach(model.parameters())
    batches, shuffler = _Batches(train), np.random.default_rng(args.seed)
    accuracy = 0.0
    for epoch in range(epochs):
        model.train()
        order = shuffler.permutation(len(train.y))[: per_epoch * size].reshape(per_epoch, size)
        label, total = f"epoch {epoch + 1}/{epochs}", F.zeros(())
        # Off a terminal, the bar shows only in epochs that are long enough to need one.
        quiet: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
        with tqdm(desc=label, total=order.size, unit=" samples", leave=False, **quiet) as bar:
            for i, rows in enumerate(order):
                optimizer.param_groups[0]["lr"] = _learning_rate(
                    epoch * per_epoch + i, epochs * per_epoch, peak
                )
                x, labels = batches(train, rows)
                with gm, blaming_the_input():
                    loss = F.cross_entropy(model(x), labels, label_smooth=_LABEL_SMOOTH)
                    gm.backward(loss)
                optimizer.step().clear_grad()
                total += loss
                if i % 16 == 0:  # reading a value waits for the device
                    bar.set_postfix_str(f"loss {loss.item():.4f}", refresh=False)
                bar.update(size)
            mean_loss = total.item() / per_epoch
        if not math.isfinite(mean_loss):
            raise UserError(f"the loss is {mean_loss} in {label}: try an --lr below {peak:g}")
        accuracy = _accuracy(model, test, batches, size)
        print(f"{label}: loss {mean_loss:.4f}, test accuracy {accuracy:.2%}", flush=True)

    seconds = time.perf_counter() - started
    print(f"done in {seconds:.1f} s")
    if args.json:
        print(json.dumps({"test_accuracy": accuracy, "seconds": seconds, "device": device}))
    return 0
