"""What a compiled kernel takes of a GPU, as the compiler reports it."""

import re
from dataclasses import dataclass

from ...kernels.target import CHIPS, cdiv
from .compiler import Binary

_TENSOR_CORE = re.compile(r"\b(?:[HID]MMA|[HIQ]GMMA|UTC[HIQ]MMA|QMMA)\b")
_LOAD = re.compile(r"\bLDG(?:STS)?\b((?:\.\w+)*)")
_WIDTH = re.compile(r"\.[US]?(8|16|64|128|256)\b")


@dataclass(frozen=True)
class KernelReport:
    name: str
    registers: int  # of each thread
    spill_bytes: int  # a thread's stack: spills, and local arrays such as that of a sine
    shared_bytes: int
    occupancy: float  # the share of a multiprocessor's warps that can be resident
    tensor_cores: bool
    tensor_core_instructions: tuple[str, ...]
    widest_load_bits: int


def _occupancy(arch: int, warps: int, registers: int, shared_bytes: int) -> float:
    most_warps, most_blocks = {86: (48, 16), 89: (48, 24), 120: (48, 24)}.get(arch, (64, 32))
    # Each quarter of a multiprocessor has 16,384 registers, which a warp takes 256 at a time.
    by_registers = 16_384 // (256 * cdiv(max(registers, 1), 8)) * 4 // warps
    reserved = 1024  # of shared memory, for each block
    by_shared = (CHIPS[f"sm_{arch}"].shared_bytes + reserved) // (shared_bytes + reserved)
    return min(most_blocks, most_warps // warps, by_registers, by_shared) * warps / most_warps


def report(binary: Binary) -> KernelReport:
    usage = {k: int(n) for k, n in re.findall(r"(REG|STACK):(\d+)", binary.resource_usage())}
    sass, shared = binary.sass(), binary.metadata["shared"]
    instructions = tuple(sorted(set(_TENSOR_CORE.findall(sass))))
    widths = [max(map(int, _WIDTH.findall(load)), default=32) for load in _LOAD.findall(sass)]
    return KernelReport(
        binary.name,
        usage["REG"],
        usage["STACK"],
        shared,
        _occupancy(binary.arch, binary.metadata["num_warps"], usage["REG"], shared),
        bool(instructions),
        instructions,
        max(widths, default=0),
    )
