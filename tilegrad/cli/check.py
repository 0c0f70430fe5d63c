"""`tilegrad check`: runs a script on a simulated GPU in checked mode, and lists its kernels."""

import argparse
import json
import os
import sys
from contextlib import ExitStack

from .. import Tensor, get_default_device, set_default_device
from ..engine.device.base import KernelFault
from ..engine.device.compiler import Binary
from ..engine.device.cpu.checks import checked
from ..engine.device.cpu.watch import parse_waiver, waived
from ..engine.device.report import KernelReport, report
from ..engine.device.sim import driver
from ..kernels.target import CHIPS
from . import script
from .errors import blaming_the_input

_JSON_KEYS = (
    "name",
    "registers",
    "spill_bytes",
    "shared_bytes",
    "tensor_cores",
    "widest_load_bits",
)
_ROW = "{:<28}{:>10}{:>13}{:>14}{:>11}{:>14}{:>13}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=list(CHIPS), default="sm_90", help="default: sm_90")
    parser.add_argument("--json", action="store_true", help="end the output with a line of JSON")
    waiver = "turn one kind of check off for one kernel; may be repeated"
    parser.add_argument("--waive", action="append", default=[], metavar="KERNEL:CHECK", help=waiver)
    script.add_arguments(parser)


def _table(reports: list[KernelReport]) -> str:
    heads = "registers", "spill bytes", "shared bytes", "occupancy", "tensor cores", "widest load"
    rows = [_ROW.format("kernel", *heads)]
    for x in reports:
        cores = ",".join(x.tensor_core_instructions) or "-"
        load = f"{x.widest_load_bits} bits" if x.widest_load_bits else "-"
        sizes = x.registers, x.spill_bytes, x.shared_bytes
        rows.append(_ROW.format(x.name, *sizes, f"{x.occupancy:.0%}", cores, load))
    return "\n".join(rows)


def run(args: argparse.Namespace) -> int:
    script.check_exists(args.script)
    os.environ["TILEGRAD_DEVICE"] = f"sim:{args.arch}"  # so that "gpu0" means it too
    dropped_in: list[Binary] = []  # what the script launches itself, on torch tensors
    with ExitStack() as stack, checked():
        with blaming_the_input():
            for text in args.waive:
                stack.enter_context(waived(*parse_waiver(text)))
            set_default_device()
            from ..interop.kernels import standing_in  # it imports torch, so after the simulation

            stack.enter_context(standing_in(args.arch, dropped_in))
        device = get_default_device()
        status = script.run_script(args.script, args.args)
    try:
        Tensor(0, device=device).item()  # a bad index is reported by the next read
    except IndexError as error:
        print(f"IndexError: {error}", file=sys.stderr)
        status = status or 1
    if KernelFault.raised and not status:
        print(f"the script caught {KernelFault.raised} KernelFault(s)", file=sys.stderr)
        status = 1
    binaries = {x.key: x for x in (*(f.binary for f in driver.functions.values()), *dropped_in)}
    reports = sorted(map(report, binaries.values()), key=lambda x: x.name)
    print(f"\n{_table(reports)}")
    outcome = "the script failed" if status else "no fault found"
    print(f"{len(reports)} kernels compiled for {device.describe()}: {outcome}")
    if args.json:
        print(json.dumps({"kernels": [{k: getattr(x, k) for k in _JSON_KEYS} for x in reports]}))
    return status
