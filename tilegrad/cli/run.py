"""`tilegrad run`: runs a script that was written for MegEngine or MindSpore."""

import argparse
from typing import Any

from .. import compat
from . import script


def add_parser(commands: Any) -> None:
    summary = "run a script in which megengine and mindspore are tilegrad"
    parser = commands.add_parser("run", help=summary, description=summary)
    generation = "the version of MegEngine that it was written for (default: 1.x)"
    parser.add_argument("--megengine", choices=["0.x", "1.x"], default="1.x", help=generation)
    script.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    script.check_exists(args.script)
    compat.install(args.megengine)
    return script.run_script(args.script, args.args)
