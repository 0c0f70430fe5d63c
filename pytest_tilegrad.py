"""pytest's `--triton-cpu` and `--triton-checked`.

pytest imports this in every run, so it lies outside the package, and imports tilegrad only when
one of its flags is given.
"""

from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("tilegrad", "Triton kernels with no GPU").addoption
    option("--triton-cpu", action="store_true", help="run Triton kernels and 'cuda' on the CPU")
    option("--triton-checked", action="store_true", help="the same, with every launch checked")
    option("--triton-arch", default="sm_90", help="the chip to answer as (default: sm_90)")
    waiver = "turn one kind of check off for one kernel; may be repeated"
    option("--triton-waive", action="append", default=[], metavar="KERNEL:CHECK", help=waiver)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may already ask whether there is a GPU."""
    options = early_config.known_args_namespace
    if not (options.triton_cpu or options.triton_checked):
        return
    from tilegrad.engine.device.cpu.watch import parse_waiver
    from tilegrad.testing import checked, triton_cpu, waived

    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    try:
        stack.enter_context(triton_cpu(options.triton_arch))
        for text in options.triton_waive:
            stack.enter_context(waived(*parse_waiver(text)))
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    if options.triton_checked:
        stack.enter_context(checked())
    early_config.pluginmanager.register(_Reports(options))


class _Reports:
    def __init__(self, options: Any) -> None:
        self.options = options

    def pytest_report_header(self) -> str:
        checks = ", checked" * self.options.triton_checked
        return f"tilegrad: Triton kernels run on the CPU, as {self.options.triton_arch}{checks}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A test that needs what only a GPU can run is skipped, with that as the reason."""
        from tilegrad.engine.device.cpu.elementwise import LoweringError

        report = yield
        error = call.excinfo.value if call.excinfo else None
        while error and not isinstance(error, LoweringError):
            error = error.__cause__
        if error and report.failed:
            report.outcome = "skipped"
            report.longrepr = str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}"
        return report
