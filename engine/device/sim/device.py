"""The simulated GPU, which adds to the CUDA device only its name and checked mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ....kernels.plan import Plan
from ....kernels.target import CHIPS
from .. import compiler
from ..base import Run, open_scopes
from ..compiler import Specialization
from ..cpu.checks import Watch, checked_code
from ..cuda import CudaDevice, building_the_launcher
from . import api, driver


class SimulatedDevice(CudaDevice):
    is_real_gpu = False

    def __init__(self, chip: str, names: tuple[str, ...]) -> None:
        super().__init__(driver.add_device(CHIPS[chip]), api)
        self.name, self._names = names[0], names
        with building_the_launcher():
            compiler.activate_driver(api)

    def describe(self) -> str:
        return f"{self.name} (a simulated GPU, which runs on the CPU)"

    def load(self, plan: Plan, part: range) -> Run:
        launch_all = super().load(plan, part)
        if not driver.is_executing():
            return launch_all

        def run(values: list[Any]) -> None:
            watch = Watch.of(plan, part) if open_scopes else None
            if watch:
                launches = iter(plan.launches[part.start : part.stop])
                driver.thread.executor = partial(_watched, watch, launches)
            try:
                launch_all(values)
            except (RuntimeError, SystemError):  # the launcher keeps only the text of an error
                error, driver.thread.error = driver.thread.error, None
                if error:
                    raise error from None
                raise
            finally:
                driver.thread.executor = None
            if watch:  # waiting makes the op that caused a fault raise it
                api.current_stream(self.index).synchronize()
                if part.stop == len(plan.launches):
                    watch.finish()

        return run


def _watched(
    watch: Watch, launches: Any, function: driver.Function, grid: Sequence[int], cells: list[int]
) -> Callable[[], None]:
    """Checks a launch with the parameters that really reached the driver."""
    launch = next(launches)
    kernel = Specialization(launch)
    assert tuple(grid) == launch.grid, f"{kernel.name}: the grid {launch.grid} arrived as {grid}"
    code = checked_code(kernel, function.binary.key, lambda: function.ttir)
    return partial(watch.run, launch, kernel, code, cells)
