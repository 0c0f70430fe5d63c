"""Targets: what a planner knows of the chip that it plans for."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    """An architecture (90 for sm_90, 0 for a CPU), its multiprocessors and its shared memory."""

    arch: int
    multiprocessors: int
    shared_bytes: int
    # Offsets are 32-bit below this. The margin is for the masked lanes of a last tile.
    narrow_index_limit: int = 2**31 - 2**24
    # What tuning has measured: for the name of a problem, the fields of its fastest candidate.
    tuned: Mapping[str, Mapping[str, int]] = field(default_factory=dict, hash=False)

    @property
    def is_gpu(self) -> bool:
        return self.arch > 0

    @property
    def resident_programs(self) -> int:
        """How many programs of four warps can run at once."""
        return self.multiprocessors * (16 if self.is_gpu else 1)

    def split(self, length: int, programs: int, block: int, least: int) -> int:
        """How much of a sum of `length` terms one program takes, in whole blocks.

        A sum is split only while `programs` leave multiprocessors idle, and never below `least`
        terms, since the parts cost a second launch.
        """
        parts = max(1, min(2 * self.multiprocessors // max(programs, 1), length // least))
        return max(1, cdiv(length, parts * block)) * block


# One well-known card of each architecture, for planning with no GPU at hand.
CHIPS = {
    "sm_80": Target(80, 108, 166_912),  # A100
    "sm_86": Target(86, 82, 101_376),  # RTX 3090
    "sm_89": Target(89, 128, 101_376),  # RTX 4090
    "sm_90": Target(90, 132, 232_448),  # H100
    "sm_100": Target(100, 148, 232_448),  # B200
    "sm_120": Target(120, 170, 101_376),  # RTX 5090
}


# The elements in a tile of a kernel that is bound by memory: eight for each thread of four warps.
TILE = 1024


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def fit(size: int, blocks: tuple[int, ...]) -> int:
    """The first of `blocks` that holds `size`, or the last. Each choice costs a compile."""
    return next((block for block in blocks if block >= size), blocks[-1])
