"""`sweep`, a microbenchmark of several functions over a range of sizes."""

import copy
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ..engine.device import get_device
from ..engine.device.base import open_scopes
from ..engine.nested import leaves
from ..engine.tensor import Tensor
from .compare import assert_agree, host_copies, listed
from .dropin import cpu_unless_gpu
from .timer import side_by_side

Contestants = Mapping[str, Callable[..., Any]]


@dataclass
class Sweep:
    """What `sweep` measured. It prints as a table.

    Each of `rows` has `size`, `name`, `seconds`, `spread`, `ratio` (to the first contestant's
    time), `bytes/s`, `flop/s` and `roofline`. `about` says where they were measured.
    """

    about: dict[str, Any]
    rows: list[dict[str, Any]]

    def __str__(self) -> str:
        table = [["size", "contestant", "µs", "spread", "ratio", "GB/s", "GFLOP/s", "roofline"]]
        for x in self.rows:
            time = f"{x['seconds'] * 1e6:,.1f}", f"±{x['spread'] / 2:.0%}", f"{x['ratio']:.2f}"
            rates = (f"{x[key] / 1e9:,.1f}" if x[key] else "-" for key in ("bytes/s", "flop/s"))
            table.append([str(x["size"]), x["name"], *time, *rates, f"{x['roofline']:.0%}"])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ("  ".join(map(str.rjust, row, widths)) for row in table)
        return "\n".join([f"on {self.about['device']}", *lines])

    def save(self, file: str | PathLike[str]) -> None:
        """Writes `about` and `rows` as JSON."""
        Path(file).write_text(json.dumps(self.about | {"rows": self.rows}, indent=1, default=str))

    def plot(self, file: str | PathLike[str]) -> None:
        """Draws each contestant's time, and its share of the roofline, against the size."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 4), layout="constrained")
        times, shares = figure.subplots(1, 2)
        for name in dict.fromkeys(row["name"] for row in self.rows):
            rows = [row for row in self.rows if row["name"] == name]
            sizes = [str(row["size"]) for row in rows]
            times.plot(sizes, [row["seconds"] * 1e6 for row in rows], "o-", label=name)
            shares.plot(sizes, [row["roofline"] * 100 for row in rows], "o-")
        times.set(xlabel="size", ylabel="µs", yscale="log")
        shares.set(xlabel="size", ylabel="% of the roofline", ylim=(0, None))
        times.legend()
        figure.suptitle(self.about["device"])
        figure.savefig(Path(file))


def _arrays(x: Any) -> list[Any]:
    """The tensors and arrays in an argument, which may be a list or a dict of them."""
    return [y for y in leaves(x) if hasattr(y, "__dlpack__")]


def _fresh(x: Any, memo: dict[int, Any]) -> Any:
    """A copy that a contestant may write to, with the same strides and the same aliases."""
    if type(x) in (tuple, list):
        return type(x)(_fresh(item, memo) for item in x)
    if isinstance(x, dict):
        return {key: _fresh(item, memo) for key, item in x.items()}
    if not getattr(x, "is_leaf", True):  # torch copies no tensor that has a history
        return copy.deepcopy(x.detach(), memo).requires_grad_()
    return copy.deepcopy(x, memo) if hasattr(x, "__dlpack__") else x


def _place(arguments: list[Any]) -> tuple[str, str]:
    """torch's names for the device that really holds the arguments, and for their float type."""
    device, dtype = "cpu", "float32"
    for x in reversed(_arrays(arguments)):
        if isinstance(x, Tensor):
            device = x.device.name.replace("gpu", "cuda:") if x.device.is_real_gpu else "cpu"
        elif hasattr(x, "data_ptr"):
            device = str(x.device)
        name = str(getattr(x, "dtype", "")).removeprefix("torch.")
        dtype = name if name in ("float16", "bfloat16", "float32", "float64") else dtype
    return device, dtype


def _nbytes(x: Any) -> int:
    return x.size * x.dtype.itemsize if isinstance(x, Tensor) else getattr(x, "nbytes", 0)


def _check(contestants: Contestants, size: Any, args: list[Any], tolerance: Any) -> int:
    """Returns the bytes of the arguments and the results."""
    first = next(iter(contestants))
    wanted: list[Any] = []
    for name, f in contestants.items():
        got = host_copies(f(*_fresh(args, {})))
        wanted = wanted or got
        try:
            assert_agree(got, wanted, tolerance)
        except AssertionError as error:
            raise AssertionError(
                f"sweep: at size {size}, {name} differs from {first}: {error}"
            ) from None
    return sum(_nbytes(x) for x in (*_arrays(args), *wanted))


def sweep(
    contestants: Contestants,
    sizes: Iterable[Any],
    inputs: Callable[[Any], Any],
    *,
    flops: Callable[[Any], float] | None = None,
    nbytes: Callable[[Any], float] | None = None,
    tolerance: float | None = None,
    seconds: float = 0.2,
) -> Sweep:
    """Times each of the named functions on `inputs(size)`, in turns, for `seconds` at each size.

        print(sweep({"torch": torch.relu, "mine": relu}, [2**10, 2**20], lambda n: torch.randn(n)))

    Before anything is timed, every result must agree with the first contestant's, to the
    `tolerance` of `check_kernel`. `flops(size)` and `nbytes(size)` are the work of a call; by
    default it moves its inputs and results once. The roofline is the time of that work at the
    rates of PyTorch's large copy and matmul. With no GPU it runs under `triton_cpu`.
    """
    from ..interop import values  # it imports torch

    if not contestants or not (sizes := list(sizes)):
        raise ValueError("sweep: needs at least one contestant and one size")
    rows = []
    with cpu_unless_gpu():
        moved = [_check(contestants, n, listed(inputs(n)), tolerance) for n in sizes]
        for size, least in zip(sizes, moved, strict=True):
            args = listed(inputs(size))
            device, dtype = _place(args)
            calls = {name: partial(f, *args) for name, f in contestants.items()}
            times = side_by_side(calls, seconds, values.waiting_for(device))
            work = nbytes(size) if nbytes else least, flops(size) if flops else 0
            bandwidth, peak = values.roofline(device, dtype)
            bound = max(work[0] / bandwidth, work[1] / peak)
            for name, time in times.items():
                row = {"size": size, "name": name, "seconds": float(time), "spread": time.spread}
                row |= {"ratio": time / next(iter(times.values())), "roofline": bound / time}
                rows.append(row | {"bytes/s": work[0] / time, "flop/s": work[1] / time})
    on_gpu = device != "cpu"
    where = values.describe(device) if on_gpu else get_device("cpu").describe()
    where += ", in checked mode" * bool(open_scopes and not on_gpu)
    return Sweep({"device": where, "measured on a GPU": on_gpu}, rows)
