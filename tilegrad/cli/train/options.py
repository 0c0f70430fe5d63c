"""The options of `tilegrad train`, some of which `predict` and `export` share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...engine.jit.tuning.tuner import USUAL_SECONDS
from .networks import BUILT_IN

_LONGEST_SIDE = 4096


def at_least(least: float, kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, got {text}")
        return value

    return number


def path(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def _rate(text: str) -> float:
    if (rate := at_least(0, float)(text)) > 3e38:
        raise argparse.ArgumentTypeError(f"must be 3e38 or less, which float32 holds, got {text}")
    return float(rate)


def model(text: str) -> str:
    if text in BUILT_IN:
        return text
    file, _, function = (f"{text}:build" if text.endswith(".py") else text).rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise argparse.ArgumentTypeError(
            f"must be {', '.join(BUILT_IN)} or FILE.py:FUNCTION, got {text}"
        )
    return f"{path(file).absolute()}:{function}"


def _image_size(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"(\d+)(?:[x,](\d+))?", text.lower())
    if not sides or not all(1 <= int(side) <= _LONGEST_SIDE for side in sides.groups("1")):
        raise argparse.ArgumentTypeError(
            f"must be a side or HEIGHTxWIDTH, from 1 to {_LONGEST_SIDE}, got {text}"
        )
    return int(sides[1]), int(sides[2] or sides[1])


def _separator(text: str) -> str:
    text = {"tab": "\t", "\\t": "\t"}.get(text, text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one ASCII character, or tab, got {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text} is no encoding of text") from None
    return text


def add_format_options(option: Callable[..., Any]) -> None:
    option("--separator", type=_separator, help="between cells (default: the header shows it)")
    option(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or , (default: the cells show it)"
    )
    option("--encoding", type=_encoding, help="such as cp1252 or utf-16 (default: utf-8)")
    option("--header-row", type=at_least(1, int), metavar="N", help="default: the names show it")


def _add_data_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument_group("data").add_argument
    option(
        "--data",
        type=path,
        help="a CSV, TSV or Parquet table, a folder of pictures or of IDX or CIFAR-10 files, an "
        ".npz, or for gpt a text file (default: the UCI digits)",
    )
    option("--test", type=path, help="a table or pictures to test on (default: a fifth of --data)")
    option("--task", choices=["classification", "regression"], help="default: the target decides")
    option("--exact-labels", action="store_true", default=None, help="Cat is not cat, nor 1.0 1")
    option = parser.add_argument_group("tables").add_argument
    option("--target", metavar="COLUMN", help="the column to predict")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
    option("--ignore", **columns, help="leave these out")
    option("--categories", **columns, help="take these for categories")
    option("--numbers", **columns, help="take these for numbers")
    add_format_options(option)
    option = parser.add_argument_group("pictures").add_argument
    option(
        "--image-size",
        type=_image_size,
        metavar="SIZE",
        help="a side, or HEIGHTxWIDTH (default: their usual size, 64 at most)",
    )
    option("--augment", action="store_true", default=None, help="crop, flip and tint at random")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_data_options(parser)
    option = parser.add_argument
    option(
        "--model",
        type=model,
        help=f"{', '.join(BUILT_IN)}, or FILE.py:FUNCTION, which takes (shape, outputs) and "
        "returns a tilegrad or a PyTorch Module (default: tabular for a table, and else mlp)",
    )
    option("--weights", type=path, metavar="FILE", help="start from these, or from a run's folder")
    option("--epochs", type=at_least(1, int), help="default: 3, or more for a small data set")
    option("--batch-size", type=at_least(1, int), help="default: the model's")
    option("--lr", type=_rate, help="the peak learning rate (default: the model's)")
    option("--seed", type=at_least(0, int), help="for weights and data order (default: 0)")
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
        type=at_least(0, float),
        metavar="SECONDS",
        help="join more launches, which may round otherwise; first time other tiles and joins on "
        "this device, and keep the winners for later runs with --tune "
        f"(default: {USUAL_SECONDS:.0f} seconds)",
    )
    option("--device", help="cpu, gpu0, ... (default: a GPU if there is one)")
    option("--ranks", type=at_least(1, int), default=1, help="processes that share each batch")
    option("--out", type=path, metavar="DIR", help="keep a checkpoint, metrics and plots here")
    option(
        "--resume",
        nargs="?",
        const=True,
        type=path,
        metavar="DIR",
        help="go on with the run in DIR, or in --out",
    )
    option("--json", action="store_true", help="end the output with a line of JSON")
