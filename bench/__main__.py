"""The command line of the benchmarks."""

import argparse
import importlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tilegrad
from tilegrad.engine.jit.tuning.tuner import USUAL_SECONDS

from .results import Results, compare

_SUMMARIES = {
    "kernels": "each kernel family, forward and backward, beside PyTorch's op",
    "steps": "training steps of the reference workloads, beside PyTorch's",
    "host": "the host's cost of the CUDA path, through a driver that runs nothing",
    "interpreter": "unchanged Triton kernels on the CPU, beside Triton's interpreter",
    "gradients": "the workloads' gradients in a static trace, checked against PyTorch's",
    "nccl": "the collectives and a data-parallel step, on up to two GPUs",
}
_TUNABLE = ("kernels", "steps", "gradients")


def main(argv: Sequence[str] | None = None, prog: str = "python -m bench") -> None:
    parser = argparse.ArgumentParser(prog=prog)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _SUMMARIES.items():
        option = commands.add_parser(name, help=summary, description=summary).add_argument
        option("--filter", default="", metavar="REGEX", help="only the cases whose names match")
        option("--seconds", type=float, default=0.3, help="to time each contestant for")
        option("--json", type=Path, metavar="FILE", help="save the results, after each case")
        option("--plot", type=Path, metavar="FILE", help="draw the ratios")
        option("--quick", action="store_true", help="leave out what is large or slow to start")
        if name in _TUNABLE:
            hint = "also tune each case, for this long at most"
            budget: dict[str, Any] = {"const": USUAL_SECONDS, "default": 0, "type": float}
            option("--tune", nargs="?", **budget, metavar="SECONDS", help=hint)
    option = commands.add_parser("compile", help="fill the cache, on all cores").add_argument
    option("--filter", default="", metavar="REGEX", help="only the cases whose names match")
    option("--quick", action="store_true", help="for the benchmarks' --quick")
    option = commands.add_parser("compare", help="two saved runs, case by case").add_argument
    option("runs", nargs=2, type=Path, metavar="FILE")
    option = commands.add_parser("report", help="the GPU tests and all benchmarks").add_argument
    option("--out", type=Path, default=Path(os.environ.get("OUT") or "gpu-report"), metavar="DIR")
    option("--seconds", type=float, default=500, help="the time allowed in all")
    option("--quick", action="store_true", help="a rehearsal at small sizes")
    option("--data", type=Path, metavar="DIR", help="for tilegrad train (default: the digits)")
    args = parser.parse_args(argv)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    if args.command == "compare":
        try:
            print(compare(*args.runs))
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"cannot compare these runs: {error!r}")
    elif args.command == "report":
        from .report import ROOT, run

        if not (ROOT / "tests" / "kernels").is_dir():
            parser.error("the report runs the tests, and so needs a checkout")
        raise SystemExit(run(args.out, args.seconds, args.quick, args.data))
    elif args.command == "compile":
        tilegrad.get_default_device()  # before anything can load NVIDIA's driver
        importlib.import_module(".ahead", __package__).run(args.filter, args.quick)
    else:
        if args.command == "host":  # before anything can load NVIDIA's driver
            os.environ["TILEGRAD_DEVICE"] = "sim:sm_90"
        results = Results(args.command, args.filter, args.json)
        try:
            benchmark = importlib.import_module(f".{args.command}", __package__)
            tuning = [args.tune] if args.command in _TUNABLE else []
            benchmark.run(results, args.seconds, args.quick, *tuning)
        finally:  # a run that is cut short has its plot too
            if args.plot and results.rows:
                results.plot(args.plot)
        if not results.rows:
            parser.error(f"no case matches {args.filter!r}")
        raise SystemExit(any("error" in row for row in results.rows))


if __name__ == "__main__":
    main()
