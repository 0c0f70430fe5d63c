"""What a compiled kernel takes of a GPU, as the compiler reports it."""

import re
from dataclasses import dataclass

from ...kernels.plan import Launch
from ...kernels.target import CHIPS, cdiv
from .base import Device
from .compiler import UNFIT_CONFIG, Binary

# These read the PTX, since disassembling takes half a second a kernel. Each instruction of the
# tensor cores is named for the machine instruction that it becomes.
_TENSOR_CORES = {"\tmma.sync": "HMMA", "wgmma.mma_async": "HGMMA", "tcgen05.mma": "UTCHMMA"}
_LOAD = re.compile(r"\bld(?:\.volatile)?\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\.[^,]*,[^,]*, (0x[0-9a-f]+|\d+)")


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
    chip = min(CHIPS.values(), key=lambda chip: abs(chip.arch - arch))
    by_shared = (chip.shared_bytes + reserved) // (shared_bytes + reserved)
    return min(most_blocks, most_warps // warps, by_registers, by_shared) * warps / most_warps


def fits(device: Device, launch: Launch) -> bool:
    """Compiles it, and says whether the chip holds it with no spill. Any thread may ask."""
    try:
        found = device.compile(launch)
    except UNFIT_CONFIG:
        return False
    return not (found and (found.spill_bytes or found.shared_bytes > device.target.shared_bytes))


def report(binary: Binary) -> KernelReport:
    registers, stack = binary.registers_and_stack()
    ptx, shared = binary.ptx(), binary.metadata["shared"]
    instructions = tuple(name for text, name in _TENSOR_CORES.items() if text in ptx)
    widths = [int(count or 1) * int(bits) for count, bits in _LOAD.findall(ptx)]
    widths += [8 * int(size, 0) for size in _ASYNC_COPY.findall(ptx)]
    occupancy = _occupancy(binary.arch, binary.metadata["num_warps"], registers, shared)
    widest = max(widths, default=0)
    return KernelReport(
        binary.name, registers, stack, shared, occupancy, bool(instructions), instructions, widest
    )
