"""The `tilegrad` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..engine.device.cpu.build import BuildError
from ..engine.optional import MissingLibrary
from . import bench, check, export, predict, run, train
from .errors import UserError
from .text import show


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tilegrad", description="Train small networks on Triton kernels."
    )
    parser.add_argument("--version", action="version", version=f"tilegrad {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (train, predict, export, check, run, bench):
        command.add_parser(commands)
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        if argv[:1] == ["bench"]:
            return bench.run(argv[1:])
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
