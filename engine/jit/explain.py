"""What `explain` prints of the programs that a call ran."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from ...kernels.plan import Launch
from ..device.compiler import in_parallel
from .graph import bytes_moved
from .program import Program

_NOT_SIZES = ("AXIS", "NEUTRAL")  # the integer constants of our kernels that are no side of a tile


def longest_chain(program: Program) -> int:
    """How many launches must run one after another, however large the chip."""
    written: defaultdict[int, int] = defaultdict(int)  # by slot, the length of the chain so far
    used: defaultdict[int, int] = defaultdict(int)
    for _, launches in groupby(program.launches, attrgetter("node")):
        used_by_others = used.copy()
        for x in launches:
            slots = {buffer.slot for buffer in x.launch.buffers}
            waits = ((used_by_others if slot in x.writes else written)[slot] for slot in slots)
            length = 1 + max(waits, default=0)
            used.update({slot: max(used[slot], length) for slot in slots})
            written.update({slot: max(written[slot], length) for slot in x.writes})
    return max(used.values(), default=0)


def _tile(launch: Launch) -> str:
    names = [p.name for p in launch.kernel.params if p.is_constexpr and p.name not in _NOT_SIZES]
    sides = [getattr(launch.args[name], "value", launch.args[name]) for name in names]
    return "×".join(str(side) for side in sides if type(side) is int) or "-"


def explained(name: str, programs: Sequence[Program]) -> Iterator[str]:
    launches = [(p.device, *x) for p in programs for x in zip(p.plan.launches, p.ops, strict=True)]
    devices = ", ".join(dict.fromkeys(p.device.describe() for p in programs)) or "no device"
    yield f"{name}: {len(launches)} launches in {len(programs)} program(s) on {devices}"
    row = "{:>5}  {:<26}{:>9}  {:<12}{:>6}{:>11}{:>13}  {}".format
    yield row("", "kernel", "grid", "tile", "warps", "registers", "bytes", "op")
    reports = in_parallel(lambda x: x[0].compile(x[1]), launches)
    for number, ((_, launch, op), report) in enumerate(zip(launches, reports, strict=True), 1):
        grid = "×".join(map(str, launch.grid)).removesuffix("×1").removesuffix("×1")
        threads = (launch.options.get("num_warps", 4), report.registers) if report else ("-", "-")
        moved = f"{bytes_moved(launch):,}"
        yield row(number, launch.name, grid, _tile(launch), *threads, moved, op)
    yield f"moved: {sum(bytes_moved(launch) for _, launch, _ in launches):,} bytes"
    yield f"longest chain of dependent launches: {sum(map(longest_chain, programs))}"
    yield f"arena: {max((p.arena_bytes for p in programs), default=0):,} bytes"
