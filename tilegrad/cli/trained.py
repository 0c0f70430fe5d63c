"""A run's folder, opened in order to use its network."""

import argparse
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .. import Tensor, set_default_device
from ..data.files import ARRAYS, channels_first, read_samples
from ..nn import Module
from .text import warn
from .train import options
from .train.folder import RunFolder
from .train.language import text_network
from .train.networks import build_network, restore
from .train.preparation import Features, Preparation
from .train.settings import Settings, saved_settings
from .train.sources import read_data


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=options.path, metavar="RUN", help="what --out has saved")
    parser.add_argument("--model", type=options.model, help="FILE.py:FUNCTION, if that has moved")
    parser.add_argument("--device", help="cpu, gpu0, ... (default: a GPU if there is one)")


def _recovered(settings: Settings, run: dict[str, Any], input: Path) -> Preparation:
    """Version 0.1 saved only the scaling. Its data tells the rest, or else its weights do."""
    with suppress(ValueError):
        if (data := read_data(settings, run)).fingerprint() == run["fingerprint"]:
            return data.preparation
    warn(f"without {settings.data}, the classes have only numbers")
    first, *_, last = matrices = [x for x in run["model"].values() if x.ndim > 1]
    shape, channels = first.shape[1:], first.shape[1]
    if input.suffix.lower() in ARRAYS and (x := read_samples(input)).ndim > 2:
        shape = channels_first(x).shape[1:]  # the weights leave the images' sides open
    elif first.ndim == 4:
        features = next(x for x in matrices if x.ndim == 2).shape[1]
        side = 4 * math.isqrt(features // 64) if settings.model == "cnn" else 32
        shape = channels, side, side
    elif not run["preprocessing"]["mean"].ndim:  # images, which the network flattens
        squares = [(c, *[math.isqrt(channels // c)] * 2) for c in (1, 3)]
        shape = next((x for x in squares if math.prod(x) == channels), shape)
    classes = [*map(str, range(len(last)))]
    return Preparation(shape, **run["preprocessing"], classes=classes)


def open_run(args: argparse.Namespace, purpose: str) -> tuple[Settings, Module, Preparation | None]:
    """The network is ready to evaluate. One for text has no preparation."""
    set_default_device(args.device or "xpux")
    is_checkpoint = args.folder.name == "checkpoint.safetensors"
    run = RunFolder(args.folder.parent if is_checkpoint else args.folder).read(purpose)
    settings = saved_settings(run["settings"], argparse.Namespace(model=args.model))
    if len(run["history"]) < settings.epochs:
        done = f"{len(run['history'])} of its {settings.epochs} epochs"
        warn(f"the run has made only {done}")
    if settings.has_text:
        network, preparation = text_network(settings), None
    else:
        saved = run["preprocessing"]
        preparation = (
            Preparation.from_state_dict(saved)
            if "shape" in saved
            else _recovered(settings, run, Path(getattr(args, "input", "")))
        )
        example = Features(preparation)(Tensor(np.zeros((2, *preparation.shape))))
        network = build_network(settings.model, example, preparation.outputs, settings.seed)
    restore(network, run, settings.model)
    return settings, network.eval(), preparation
