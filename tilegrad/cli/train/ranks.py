"""`--ranks`: the same run in several processes, of which rank 0 speaks and saves."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ... import distributed as dist
from ... import get_default_device, get_device_count, set_default_device
from ...engine.device.cpu.build import BuildError
from ..errors import UserError, blaming_the_input

Train = Callable[[argparse.Namespace], int]


def _device_type(args: argparse.Namespace) -> str:
    with blaming_the_input():
        set_default_device(args.device or "xpux")
    if get_default_device() == "cpu":
        return "cpu"
    if get_default_device() != "gpu0" or args.ranks > get_device_count("gpu"):
        raise UserError(
            f"--ranks {args.ranks} needs the GPUs from gpu0 to gpu{args.ranks - 1}, or --device cpu"
        )
    return "gpu"


def _rank(train: Train, args: argparse.Namespace, pid_file: Path) -> None:
    if dist.get_rank() == 0:
        pid_file.write_text(str(os.getpid()))
    else:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if status := train(args):
        raise SystemExit(status)  # for the launcher to end the others


def run_on_ranks(train: Train, args: argparse.Namespace) -> int:
    """A first SIGINT or SIGTERM is passed on to rank 0, so that it can save."""
    launch = dist.launcher(_rank, args.ranks, device_type=_device_type(args))
    with ExitStack() as stack:
        pid_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pid")
        pid_file.touch()

        def pass_on(number: int, frame: Any) -> None:
            if not (pid := pid_file.read_text()):
                raise KeyboardInterrupt
            pid_file.write_text("")
            os.kill(int(pid), number)

        for number in (signal.SIGINT, signal.SIGTERM) if args.out else ():
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        try:
            launch(train, args, pid_file)
        except RuntimeError as error:
            cause = error.__cause__
            if isinstance(cause, SystemExit):
                return int(cause.code or 0)
            plain = UserError, BuildError, MemoryError, KeyboardInterrupt, BrokenPipeError
            raise (cause if isinstance(cause, plain) else UserError(str(error))) from None
    return 0
