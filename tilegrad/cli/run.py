"""`tilegrad run`: runs a script that was written for Triton on a GPU, MegEngine or MindSpore."""

import argparse
import os
from contextlib import ExitStack
from typing import Any

import triton

from .. import compat
from ..engine.device import get_device
from ..testing.dropin import cpu_unless_gpu
from . import script
from .errors import blaming_the_input


def add_parser(commands: Any) -> None:
    summary = (
        "run a script in which megengine and mindspore are tilegrad, and, with no GPU, "
        "Triton's kernels and torch's cuda are on the CPU"
    )
    parser = commands.add_parser("run", help=summary, description=summary)
    generation = "the version of MegEngine that it was written for (default: 1.x)"
    parser.add_argument("--megengine", choices=["0.x", "1.x"], default="1.x", help=generation)
    script.add_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    script.check_exists(args.script)
    compat.install(args.megengine)
    with ExitStack() as stack:
        with blaming_the_input():
            if os.environ.get("TILEGRAD_DEVICE", "").strip().startswith("sim:"):
                get_device("xpux")  # a simulated GPU must come before torch, which this imports
            if not triton.knobs.runtime.interpret:
                stack.enter_context(cpu_unless_gpu())
        return script.run_script(args.script, args.args)
