"""The `tilegrad` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..engine.device.cpu.build import BuildError
from ..engine.optional import MissingLibrary
from . import check, export, predict, run, train
from .errors import UserError
from .text import show

# Each has `add_arguments(parser)` and `run(args)`.
_COMMANDS = {
    train: "train a network and report how it does on the test set",
    predict: "write what a trained network predicts, as CSV",
    export: "write a trained network as ONNX, or as a saved graph",
    check: "run a script on a simulated GPU, check its kernels, and list what they compile to",
    run: "run a script in which megengine and mindspore are tilegrad, and, with no GPU, "
    "Triton's kernels and torch's cuda are on the CPU",
}


def main(argv: Sequence[str] | None = None) -> int:
    purpose = "Train small networks on Triton kernels."
    parser = argparse.ArgumentParser(prog="tilegrad", description=purpose)
    parser.add_argument("--version", action="version", version=f"tilegrad {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module, summary in _COMMANDS.items():
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    commands.add_parser("bench", help="time kernels and training steps beside PyTorch's")
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        if argv[:1] == ["bench"]:  # the benchmarks parse their own arguments
            import_module("..bench.__main__", __package__).main(argv[1:], "tilegrad bench")
            return 0
        args = parser.parse_args(argv)
        return int(args.run(args))
    except (UserError, BuildError, MemoryError, MissingLibrary) as error:
        show(f"tilegrad: error: {str(error) or 'out of memory'}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tilegrad: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # whoever read the output has gone, and Python would flush to it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
