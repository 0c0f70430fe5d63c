"""How a product is cut into programs: the default rule, and the candidates that tuning may time."""

from typing import Any, NamedTuple

from .dtypes import TRITON_TYPES, DType, float32
from .layout import Ints, merge_axes
from .plan import Buffer, Plan
from .pointwise import plan_copy
from .target import Target, cdiv, fit

# A loop this short ends before a second launch, to add up its parts, could have paid for itself.
_UNSPLIT_TURNS = 16
_MOST_LOADS = 96  # the elements of a GPU's thread in one turn
_LARGEST_LAYER = 2**17  # weights that every program of a launch can afford to read

BAND = 8  # the rows of tiles that a matmul walks together


class Tiling(NamedTuple):
    """A program's tile of `m` × `n` results, which it sums `k` terms at a time."""

    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 1
    parts: int = 1  # of split-K

    def tiles(self, m: int, n: int) -> int:
        return cdiv(m, self.m) * cdiv(n, self.n)

    def chunk(self, k: int) -> int:
        """The terms of one part."""
        return max(1, cdiv(k, self.parts * self.k)) * self.k

    def split(self, k: int, parts: int) -> "Tiling":
        """With up to this many parts, none of them empty."""
        chunk = self._replace(parts=max(parts, 1)).chunk(k)
        return self._replace(parts=max(1, cdiv(k, chunk)))


def dot_precision(target: Target, dtype: DType, tf32: bool) -> str:
    """The `input_precision` of `tl.dot`."""
    # Three TF32 products beat float32 arithmetic only on the chips with fast TF32 tensor cores.
    exact = "tf32x3" if target.arch in (80, 90, 100) else "ieee"
    return "ieee" if dtype != float32 else "tf32" if tf32 else exact


def merge_batches(*operands: Buffer) -> tuple[Ints, list[Ints]]:
    """`merge_axes` of the axes before the matrices, whose own two strides follow the merged."""
    batch, every = operands[0].shape[:-2], [x.strides for x in operands]
    sizes, merged = merge_axes(batch, every, range(len(batch)))
    return sizes, [outer + whole[-2:] for outer, whole in zip(merged, every, strict=True)]


class Problem(NamedTuple):
    """`batches` products of m × k and k × n, whose operands are multiplied as `dtype`."""

    target: Target
    dtype: DType
    tf32: bool
    m: int
    n: int
    k: int
    batches: int = 1

    @property
    def precision(self) -> str:
        return dot_precision(self.target, self.dtype, self.tf32)

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype != float32 or self.precision != "ieee"

    def __str__(self) -> str:
        kind = self.precision if self.precision.startswith("tf32") else self.dtype.name
        return f"{kind} {self.batches}x{self.m}x{self.n}x{self.k}"

    def tiling(self, rows: int, columns: int, depth: int) -> Tiling:
        """With as many warps as cover the tile once. More would repeat each other's MMAs."""
        if not self.target.is_gpu:
            return Tiling(rows, columns, depth)
        warps = 8 if rows * columns > 8192 else 4
        if self.on_tensor_cores:
            # An MMA is 16 × 8. Triton lays the warps of tf32x3 along the tile's longer side alone.
            down, across = rows // 16, columns // 8
            in_line = down if rows >= columns else across
            warps = min(warps, in_line if self.precision == "tf32x3" else down * across)
        return Tiling(rows, columns, depth, warps, 3)

    def tiles(self, tiling: Tiling, row_sums: bool) -> int:
        return self.batches * tiling.tiles(self.m, self.n + (tiling.n if row_sums else 0))

    def default(self) -> Tiling:
        """The largest tile that still gives every multiprocessor a program."""
        target, depth = self.target, fit(self.k, (16, 32, 64))
        ladder: tuple[tuple[int, int], ...]
        if not target.is_gpu:
            ladder = (128, 64), (64, 64)
        elif self.dtype == float32:  # larger float32 tiles spill registers
            ladder, depth = ((64, 64), (64, 32), (32, 32)), min(depth, 32)
            ladder = ladder[:2] if self.on_tensor_cores else ladder
        else:  # Hopper's warpgroup instructions need 64 rows
            ladder = (128, 256), (128, 128), (128, 64), (64, 64), (64, 32)
            ladder = ladder if target.arch in (90, 100) else ladder[1:]
        for rows, columns in ladder:
            rows = min(rows, fit(self.m, (16, 64, 128)))
            columns = min(columns, fit(self.n, (16, 32, 64, 128, 256)))
            if self.batches * cdiv(self.m, rows) * cdiv(self.n, columns) >= target.multiprocessors:
                break
        if self.precision == "tf32x3" and target.arch == 80 and rows == columns == 64:
            depth = 16  # both halves of both operands sit in registers, and an epilogue needs some
        return self.tiling(rows, columns, depth)

    def split(self, tiling: Tiling, programs: int) -> Tiling:
        """Split-K, where the loop is long and `programs` leave multiprocessors idle."""
        if self.target.is_gpu and cdiv(self.k, tiling.k) <= _UNSPLIT_TURNS:
            return tiling
        chunk = self.target.split(self.k, programs, tiling.k, least=256)
        return tiling.split(self.k, cdiv(self.k, chunk))

    def strip(self, tiling: Tiling) -> Tiling | None:
        """For a small layer, a low and wide tile, so that a program can take whole rows.

        It is the highest that leaves hardly a multiprocessor without a strip.
        """
        if self.n * self.k > _LARGEST_LAYER:
            return None
        enough = self.target.multiprocessors * 7 // 8
        rows = next((x for x in (64, 32) if self.m >= x * enough), 16)
        columns = min(fit(self.n, (16, 32, 64, 128)), 4096 // rows)
        return self.tiling(rows, columns, min(tiling.k, 128 // self.dtype.itemsize))

    def candidates(self, default: Tiling, splits: bool) -> list[Tiling]:
        """The default, and then its neighbours, with the likeliest to win first."""
        m, n, k, warps, _, parts = default
        near = [(2 * m, n, k), (m, n, 2 * k), (m, 2 * n, k), (m // 2, n, k), (m, n // 2, k)]
        far = [(2 * m, n, 2 * k), (m, 2 * n, 2 * k), (2 * m, 2 * n, k), (m // 2, 2 * n, k)]
        far += [(m, n, 4 * k), (m, n, k // 2), (m // 2, n // 2, k)]
        tiles = [self.tiling(*sides)._replace(parts=parts) for sides in near + far]
        others = [default._replace(parts=x) for x in (2 * parts, parts // 2, 1, 4 * parts)]
        if self.target.is_gpu:
            # `cp.async` bypasses L1, which a convolution's taps would hit with one stage.
            others += [default._replace(stages=stages) for stages in (1, 2, 4)]
            others.append(default._replace(warps=2 * warps if m >= 32 * warps else warps))
        found = [x for x in (*tiles[:2], *others, *tiles[2:]) if self._is_sensible(x, default)]
        found = [x.split(self.k, x.parts if splits else 1) for x in found]
        return list(dict.fromkeys([default, *found]))

    def _is_sensible(self, tiling: Tiling, default: Tiling) -> bool:
        # A side may not grow to where half of it is padding.
        sides = zip(tiling[:3], default[:3], (self.m, self.n, self.k), strict=True)
        if not all(16 <= new <= 256 and (new <= old or new < 2 * n) for new, old, n in sides):
            return False
        # A choice holds however the operands are stored, and float32 ones pass through registers.
        loads = (tiling.m + tiling.n) * tiling.k // (32 * tiling.warps)
        return not self.target.is_gpu or loads <= _MOST_LOADS

    def operand(self, plan: Plan, x: Buffer, default: Tiling) -> Buffer:
        """`x`, which the kernel converts as it loads it, or for the largest tiles a converted copy.

        Those have no shared memory to spare, and their problems read each element many times.
        """
        if x.dtype == self.dtype or default.warps < 8:
            return x
        whole = x.view(
            tuple(n if s else 1 for n, s in zip(x.shape, x.strides, strict=True)), x.strides
        )
        copy = plan.empty(whole.shape, self.dtype, whole.layout.order)
        return plan_copy(plan, whole, copy).broadcast(x.shape)

    def arguments(self, tiling: Tiling, *operands: Buffer) -> dict[str, Any]:
        """What every product's kernel takes. There are no more stages than shared memory holds."""
        widest = max(x.dtype.itemsize for x in operands)
        room = self.target.shared_bytes // ((tiling.m + tiling.n) * tiling.k * widest)
        return {
            "OPERAND": TRITON_TYPES[self.dtype],
            "PRECISION": self.precision,
            "BLOCK_M": tiling.m,
            "BLOCK_N": tiling.n,
            "BLOCK_K": tiling.k,
            "warps": tiling.warps,
            "stages": max(1, min(tiling.stages, room)),
        }
