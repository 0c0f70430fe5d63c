"""`tilegrad run`: runs a script that was written for Triton on a GPU, MegEngine or MindSpore."""

import argparse
import ast
import os
from contextlib import ExitStack
from pathlib import Path

import triton

from .. import compat
from ..engine.device import get_device
from ..testing.dropin import cpu_unless_gpu
from . import script
from .errors import blaming_the_input

_FRAMEWORKS = {"megengine", "mindspore"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generation = "the version of MegEngine that it was written for (default: 1.x)"
    parser.add_argument("--megengine", choices=["0.x", "1.x"], default="1.x", help=generation)
    script.add_arguments(parser)


def _imports(file: Path) -> set[str]:
    """The top-level names that a file imports, anywhere in it."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):  # Python reports it, if the file is ever run
        return set()
    names = [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    names += [x.module for x in nodes if isinstance(x, ast.ImportFrom) and x.module and not x.level]
    return {name.partition(".")[0] for name in names}


def _is_for_another_framework(file: Path) -> bool:
    """Whether a script imports MegEngine or MindSpore, itself or through what lies beside it.

    If it uses torch too, it expects the truth when it asks for a GPU.
    """
    folder, pending, found = file.resolve().parent, [file], set[str]()
    while pending and not found & _FRAMEWORKS:
        for name in _imports(pending.pop()) - found:
            found.add(name)
            pending += [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/*.py")]
    return bool(found & _FRAMEWORKS)


def run(args: argparse.Namespace) -> int:
    script.check_exists(args.script)
    compat.install(args.megengine)
    if triton.knobs.runtime.interpret or _is_for_another_framework(args.script):
        return script.run_script(args.script, args.args)
    with ExitStack() as stack:
        with blaming_the_input():
            if os.environ.get("TILEGRAD_DEVICE", "").strip().startswith("sim:"):
                get_device("xpux")  # a simulated GPU must come before torch, which this imports
            stack.enter_context(cpu_unless_gpu())
        return script.run_script(args.script, args.args)
