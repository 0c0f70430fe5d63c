"""What `explain` prints of the programs that a call ran."""

from collections.abc import Iterator, Sequence

from ...kernels.plan import Launch
from ..device.compiler import in_parallel
from .dependencies import longest_chain
from .graph import bytes_moved
from .program import Program

_NOT_SIZES = ("AXIS", "BAND", "NEUTRAL")  # our kernels' integer constants that are no tile's side


def _tile(launch: Launch) -> str:
    names = [p.name for p in launch.kernel.params if p.is_constexpr and p.name not in _NOT_SIZES]
    sides = [getattr(launch.args[name], "value", launch.args[name]) for name in names]
    return "×".join(str(side) for side in sides if type(side) is int) or "-"


def explained(name: str, programs: Sequence[Program]) -> Iterator[str]:
    launches = [(p.device, x) for p in programs for x in p.launches]
    devices = ", ".join(dict.fromkeys(p.device.describe() for p in programs)) or "no device"
    yield f"{name}: {len(launches)} launches in {len(programs)} program(s) on {devices}"
    row = "{:>5}  {:<26}{:>9}  {:<12}{:>6}{:>11}{:>13}  {}".format
    yield row("", "kernel", "grid", "tile", "warps", "registers", "bytes", "op")
    reports = in_parallel(lambda x: x[0].compile(x[1]), launches)
    for number, ((_, launch), report) in enumerate(zip(launches, reports, strict=True), 1):
        grid = "×".join(map(str, launch.grid)).removesuffix("×1").removesuffix("×1")
        threads = (launch.options.get("num_warps", 4), report.registers) if report else ("-", "-")
        moved = f"{bytes_moved(launch):,}"
        yield row(number, launch.name, grid, _tile(launch), *threads, moved, launch.op)
    yield f"moved: {sum(bytes_moved(launch) for _, launch in launches):,} bytes"
    yield f"longest chain of dependent launches: {sum(longest_chain(p.launches) for p in programs)}"
    yield f"arena: {max((p.arena_bytes for p in programs), default=0):,} bytes"
