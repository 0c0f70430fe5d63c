"""`tilegrad predict`: what a trained network makes of new samples."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import functional as F
from ..amp import autocast
from ..data.files import ARRAYS, channels_first, read_samples, reading
from ..data.labels import Labels, some
from ..data.pictures import is_picture, read_pictures, walk
from ..nn import Module
from .errors import UserError, blaming_the_input
from .text import as_csv, printable, show, shown_measures, warn
from .train import options
from .train.folder import check_spares, write_file
from .train.language import SAMPLE_BYTES, continued
from .train.networks import blaming_the_model
from .train.preparation import Preparation
from .train.settings import Settings
from .train.supervised import answers, measures, outputs
from .trained import add_run_arguments, open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    option = parser.add_argument
    option("input", metavar="INPUT", help="a table, a picture, a folder, an array, or a prompt")
    option("--out", type=options.path, metavar="FILE", help="default: standard output")
    options.add_format_options(parser.add_argument_group("tables").add_argument)
    option = parser.add_argument_group("text").add_argument
    option("--length", type=options.at_least(1, int), default=SAMPLE_BYTES, help="bytes to draw")
    option("--seed", type=options.at_least(0, int), default=0, help="for the draws")


@dataclass
class _Samples:
    x: np.ndarray
    keys: dict[str, list[Any]]  # the columns that tell which sample a line is for
    true: np.ndarray | None = None  # the targets, where the input has them


def _read_table(path: Path, preparation: Preparation, args: argparse.Namespace) -> _Samples:
    from ..data.table import Format, Table  # it imports pyarrow

    columns, target = preparation.used_columns, preparation.target
    format = Format(args.separator, args.decimal, args.encoding, args.header_row)
    table = Table(path, [column.name for column in columns], format)
    x = np.stack([column.read(table) for column in columns], 1)
    for column, values in zip(columns, x.T, strict=True):
        if (gaps := np.isnan(values).sum()) == len(values) or (gaps and not column.gaps):
            warn(f"{column.name} is empty in {gaps:,} of {len(values):,} rows")
        if column.categories and (unknown := np.flatnonzero(values == -1)).size:
            strangers = some(table.labels(column.name).take(unknown).by_key(), 3)
            warn(f"{column.name} has rare or new categories: {strangers}")
    names = [c.name for c in preparation.columns if c.kind == "an identifier" and c.name in table]
    samples = _Samples(x, {name: table.labels(name).texts() for name in names})
    samples.keys = samples.keys or {"row": table.row_numbers.tolist()}
    if target in table and preparation.classes:
        samples.true = table.labels(target).numbered(preparation.classes)
    elif target in table:
        table.check_decimals(target)
        samples.true = table.numbers(target)[0]
    return samples


def _read_pictures(path: Path, preparation: Preparation) -> _Samples:
    if len(preparation.shape) != 3 or preparation.shape[0] not in (1, 3):
        raise ValueError(f"the run takes arrays of {preparation.shape}, and not pictures")
    paths = [*filter(is_picture, walk(path))] if path.is_dir() else [str(path)]
    if not paths:
        raise ValueError(f"{path} holds no pictures")
    if float(preparation.mean + 1 / preparation.scale) < 20:
        warn("the run's pixels did not go from 0 to 255, as a picture's do")
    samples = _Samples(read_pictures(paths, preparation.shape), {"file": paths})
    if path.is_dir() and preparation.classes:
        folders = np.array([Path(x).relative_to(path).parts[0] for x in paths])
        if ((true := Labels.of(folders).numbered(preparation.classes)) >= 0).all():
            samples.true = true
    return samples


def _read_array(path: Path, preparation: Preparation) -> _Samples:
    given, shape = read_samples(path), preparation.shape
    if any(column.categories for column in preparation.columns):
        raise ValueError("the run's table has categories, so it takes a table and not an array")
    for x in (given, given[None]):  # several samples, or one
        is_flat = x.shape[1:] == (math.prod(shape),)
        if is_flat or channels_first(x).shape[1:] == shape:
            x = x.reshape(-1, *shape) if is_flat else channels_first(x)
            return _Samples(x, {"row": [*range(len(x))]})
    raise ValueError(f"{path} has the shape {given.shape}, and the run takes samples of {shape}")


def _read(preparation: Preparation, args: argparse.Namespace) -> _Samples:
    with reading(path := Path(os.path.expanduser(args.input))):
        if args.out:
            check_spares(args.out, [path])
        if path.suffix.lower() in ARRAYS:
            return _read_array(path, preparation)
        if path.is_dir() or is_picture(path):
            return _read_pictures(path, preparation)
        if not preparation.columns:
            raise ValueError(
                f"the run was not trained on a table, and {path} is no picture or array"
            )
        return _read_table(path, preparation, args)


def _lines(
    network: Module, preparation: Preparation, settings: Settings, samples: _Samples
) -> Iterator[list[Any]]:
    classes, found, keys = preparation.classes, [], zip(*samples.keys.values(), strict=True)
    yield [*samples.keys, "prediction", *(f"p({name})" for name in classes)]
    x = preparation.for_device(samples.x)
    for y in outputs(network, preparation, x, settings.batch_size):
        found.append(answers(preparation, y))
        shares = F.softmax(y, 1).tolist() if classes else [[]] * len(y)
        for answer, row in zip(found[-1].tolist(), shares, strict=True):
            yield [*next(keys), classes[answer] if classes else answer, *(f"{p:.6g}" for p in row)]
    if samples.true is not None and (known := np.isfinite(samples.true)).any():
        score = measures(preparation, np.concatenate(found)[known], samples.true[known])
        show(f"{shown_measures(score)} on {known.sum():,} samples with a target", sys.stderr)


def run(args: argparse.Namespace) -> int:
    if args.out and (args.out.suffix == ".safetensors" or is_picture(args.out)):
        raise UserError(f"--out writes text, and {args.out} names weights or a picture")
    with blaming_the_input():
        settings, network, preparation = open_run(args, "predict with")
        if args.out:
            check_spares(args.out, settings.files)
        samples = preparation and _read(preparation, args)
    with blaming_the_input(), blaming_the_model(settings.model):
        if preparation and samples:
            with autocast(bool(settings.amp), settings.amp or "float16"):
                content = as_csv(_lines(network, preparation, settings, samples), bool(args.out))
        elif not (prompt := os.fsencode(args.input)):
            raise UserError("the prompt is empty")
        else:
            drawn = continued(network, prompt, args.length, args.seed)
            content = f"{printable(prompt.decode(errors='replace') + drawn)}\n".encode()
    if args.out:
        write_file(args.out, content)
    else:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    return 0
