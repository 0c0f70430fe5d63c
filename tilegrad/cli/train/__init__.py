"""`tilegrad train`: trains a reference network."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import distributed as dist
from ... import random
from ...engine.device import get_default_device, set_default_device
from ...engine.jit.tuning.tuner import USUAL_SECONDS
from ...models import WORKLOADS
from ..errors import UserError, blaming_the_input
from .classification import Classification
from .folder import RunFolder
from .language import Language
from .loop import Stopped, describe, fit
from .ranks import run_on_ranks
from .settings import Settings, new_settings, resumed_settings
from .task import Task
from .trainer import Trainer
from .tuning import own_table, resume_tuning

# What each model is trained to do.
_TASKS: dict[str, Callable[[Settings], Task]] = {
    name: Language if workload.tokens else Classification for name, workload in WORKLOADS.items()
}

# With no --epochs, a small data set is passed over until about this many steps are made.
_ENOUGH_STEPS = 400


def _at_least(least: float, kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, got {text}")
        return value

    return number


def _path(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def add_parser(commands: Any) -> None:
    summary = "train a network and report how it does on the test set"
    parser = commands.add_parser("train", help=summary, description=summary)
    option = parser.add_argument
    option("--model", choices=list(_TASKS), help="the network (default: mlp)")
    option(
        "--data",
        type=_path,
        help="a folder of IDX or CIFAR-10 files, or an .npz (default: the UCI digits); "
        "for gpt, a text file",
    )
    option("--epochs", type=_at_least(1, int), help="default: 3, or more for a small data set")
    option("--batch-size", type=_at_least(1, int), help="default: the model's")
    option("--lr", type=_at_least(0, float), help="the peak learning rate (default: the model's)")
    option("--seed", type=_at_least(0, int), help="for weights and data order (default: 0)")
    option(
        "--amp",
        nargs="?",
        const="float16",
        choices=["float16", "bfloat16"],
        help="use mixed precision, in float16 unless bfloat16 is named",
    )
    option("--eager", action="store_true", help="run op by op, not as a static trace")
    option(
        "--tune",
        nargs="?",
        const=USUAL_SECONDS,
        type=_at_least(0, float),
        metavar="SECONDS",
        help="first time other tiles on this device, and keep the winners for later runs with "
        f"--tune (default: {USUAL_SECONDS:.0f} seconds)",
    )
    option("--device", help="cpu, gpu0, ... (default: a GPU if there is one)")
    option("--ranks", type=_at_least(1, int), default=1, help="processes that share each batch")
    option("--out", type=_path, metavar="DIR", help="keep a checkpoint, metrics and a plot here")
    option(
        "--resume",
        nargs="?",
        const=True,
        type=_path,
        metavar="DIR",
        help="go on with the run in DIR, or in --out",
    )
    option("--json", action="store_true", help="end the output with a line of JSON")
    parser.set_defaults(run=run)


def _open_folder(args: argparse.Namespace) -> tuple[RunFolder | None, dict[str, Any] | None]:
    """Where to save, and the checkpoint to go on from."""
    source = args.out if args.resume is True else args.resume
    if args.resume and not source:
        raise UserError("--resume needs the run's folder: --resume DIR")
    saved = RunFolder(source).read() if source else None
    out = args.out or source
    folder = RunFolder(out) if out else None
    if folder and not (source and source.resolve() == out.resolve()):
        folder.check_unused()
    return folder, saved


def run(args: argparse.Namespace) -> int:
    return run_on_ranks(_train, args) if args.ranks > 1 else _train(args)


def _train(args: argparse.Namespace) -> int:
    if not dist.is_distributed():
        with blaming_the_input():
            set_default_device(args.device or "xpux")
    with own_table():
        return _train_on_device(args)


def _train_on_device(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    with blaming_the_input():
        folder, saved = _open_folder(args)
        settings = resumed_settings(args, saved["settings"]) if saved else new_settings(args)
        random.seed(settings.seed)
        task = _TASKS[settings.model](settings)
        usual_epochs = min(max(3, _ENOUGH_STEPS // len(task.batches)), 100)
        settings = replace(settings, epochs=settings.epochs or usual_epochs)
        tuned_for = resume_tuning(saved and saved.get("tuning"))
        trainer = Trainer(task, settings, args.eager, args.tune or tuned_for)
        if saved:
            trainer.load_state_dict(saved)
    device = get_default_device().describe()
    if dist.get_world_size() > 1:
        device = f"{dist.get_world_size()} ranks over {dist.get_backend()}, the first on {device}"
    parameters = sum(p.size for p in trainer.model.parameters())
    precision = f", mixed precision in {settings.amp}" if settings.amp else ""
    print(f"device: {device}\ndata: {task.summary}")
    print(f"model: {settings.model}, {parameters:,} parameters{precision}", flush=True)
    if saved:
        print(f"resumed at step {trainer.steps:,} of {trainer.total_steps:,}")
        if trainer.history:
            print(describe(trainer), flush=True)

    try:
        fit(trainer, None if dist.get_rank() else folder)
    except Stopped as stop:
        print(f"tilegrad: {stop}", file=sys.stderr)
        return 128 + stop.signal

    if sample := task.sample(trainer.model.eval()):
        encoding = sys.stdout.encoding or "utf-8"
        print(f"sample:\n{sample.encode(encoding, 'replace').decode(encoding)}")
    seconds = time.perf_counter() - started
    print(f"done in {seconds:.1f} s" + (f", and saved in {folder.path}" if folder else ""))
    if args.json:
        print(json.dumps(trainer.history[-1] | {"seconds": seconds, "device": device}))
    return 0
