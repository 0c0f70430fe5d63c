"""`tilegrad bench`: the benchmarks, as `python -m bench` runs them in a checkout."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any


def add_parser(commands: Any) -> None:
    """This only lists the command. The benchmarks parse their own arguments."""
    commands.add_parser("bench", help="time kernels and training steps beside PyTorch's")


def run(argv: Sequence[str]) -> int:
    import_module("..bench.__main__", __package__).main(list(argv), "tilegrad bench")
    return 0
