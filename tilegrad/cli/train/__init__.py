"""`tilegrad train`: trains a network on a table, pictures, arrays or text."""

import argparse
import json
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ... import distributed as dist
from ... import get_default_device, random, set_default_device
from ..errors import UserError, blaming_the_input
from ..text import show
from .folder import RunFolder
from .language import Language
from .loop import Stopped, describe, fit
from .networks import start_from
from .options import add_arguments as add_arguments
from .ranks import run_on_ranks
from .settings import Settings, new_settings, saved_settings
from .supervised import Supervised
from .trainer import Task, Trainer
from .tuning import own_table, resume_tuning

# With no --epochs, a small data set is passed over until about this many steps are made.
_ENOUGH_STEPS = 400


def run(args: argparse.Namespace) -> int:
    if args.resume is True and not args.out:
        raise UserError("--resume needs the run's folder: --resume DIR")
    args.resume = args.out if args.resume is True else args.resume
    args.out = args.out or args.resume
    with RunFolder(args.out).locked() if args.out else nullcontext():
        return run_on_ranks(_train, args) if args.ranks > 1 else _train(args)


def _open_folder(args: argparse.Namespace) -> tuple[RunFolder | None, dict[str, Any] | None]:
    """Where to save, and the checkpoint to go on from."""
    saved = RunFolder(args.resume).read() if args.resume else None
    folder = RunFolder(args.out) if args.out else None
    if folder and not (args.resume and args.resume.resolve() == args.out.resolve()):
        folder.check_unused()
    return folder, saved


def _usual_epochs(settings: Settings, task: Task) -> int:
    if settings.has_table:  # its steps are short, and a few dozen rows are a whole data set
        return max(3, min(5 * _ENOUGH_STEPS // len(task.batches), _ENOUGH_STEPS // 2))
    return min(max(3, _ENOUGH_STEPS // len(task.batches)), 100)


def _train(args: argparse.Namespace) -> int:
    if not dist.is_distributed():
        with blaming_the_input():
            set_default_device(args.device or "xpux")
    with own_table():
        return _train_on_device(args)


def _train_on_device(args: argparse.Namespace) -> int:
    started, device = time.perf_counter(), get_default_device().describe()
    if dist.get_world_size() > 1:
        device = f"{dist.get_world_size()} ranks over {dist.get_backend()}, the first on {device}"
    with blaming_the_input():
        folder, saved = _open_folder(args)
        settings = saved_settings(saved["settings"], args) if saved else new_settings(args)
        if folder:
            folder.check_spares(settings.files)
        random.seed(settings.seed)
        task = Language(settings) if settings.has_text else Supervised(settings, saved)
        show(f"device: {device}\ndata: " + "\n  ".join(task.summary))
        settings = replace(settings, epochs=settings.epochs or _usual_epochs(settings, task))
        tuned_for = resume_tuning(saved and saved.get("tuning"))
        trainer = Trainer(task, settings, args.eager, args.tune or tuned_for)
        if saved:
            trainer.load_state_dict(saved)
    parameters = sum(p.size for p in trainer.model.parameters())
    precision = f", mixed precision in {settings.amp}" if settings.amp else ""
    show(f"model: {settings.model}, {parameters:,} parameters{precision}")
    if saved:
        show(f"resumed at step {trainer.steps:,} of {trainer.total_steps:,}")
    elif settings.weights:
        with blaming_the_input():
            show(f"weights: {start_from(trainer.model, settings.weights)}")

    try:
        fit(trainer, None if dist.get_rank() else folder)
    except Stopped as stop:
        print(f"tilegrad: {stop}", file=sys.stderr)
        return 128 + stop.signal

    show(describe(trainer))
    if isinstance(task, Language):
        show(f"sample:\n{task.sample(trainer.model.eval())}")
    seconds = time.perf_counter() - started
    show(f"done in {seconds:.1f} s" + (f", and saved in {folder.path}" if folder else ""))
    if args.json:
        print(json.dumps(trainer.history[-1] | {"seconds": seconds, "device": device}))
    return 0
