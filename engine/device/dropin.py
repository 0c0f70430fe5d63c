"""Makes `kernel[grid](...)` run on the CPU, through Triton's private API.

Triton's own binder, specialisation, `autotune` and `heuristics` run as they are. What is replaced
is the driver that they ask about the GPU, and the compiler that they call.
"""

from __future__ import annotations

import hashlib
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import filter_traceback
from triton.runtime import Autotuner, JITFunction
from triton.runtime.errors import OutOfResources

from ...kernels.target import Target
from . import hints
from .base import open_scopes
from .compiler import FRONT_END_ARCH, Binary, _backend, _check_grid, _generic_text
from .cpu import native
from .cpu.lower import Lowering
from .cpu.lower_checked import VectorisedCheckedLowering

_CONFIG = type(triton.runtime.driver)
_real_driver = _CONFIG.active.fget


class Code(NamedTuple):
    """A kernel's C function."""

    name: str
    address: int
    is_checked: bool
    makes_pointers: bool  # from integers, so it may reach memory that is no argument


class Passed(NamedTuple):
    """One run-time parameter: its name, Triton's name for its type, and the caller's value."""

    name: str
    type: str
    value: Any


Launch = Callable[[Code, tuple[int, int, int], list[Passed]], None]


def _flattened(name: str, kind: Any, value: Any) -> Iterator[Passed]:
    if isinstance(kind, tuple):
        for i, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flattened(f"{name}[{i}]", *pair)
    elif kind.startswith("tensordesc"):  # as Triton passes one to a chip without TMA
        sizes = [*value.shape, *value.strides]
        rounds = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
        yield Passed(name, "*", value.base)
        for number in (*sizes, value.padding == "nan", *rounds, *sizes):
            yield Passed(name, "i64", number)
    elif kind != "constexpr":
        yield Passed(name, kind, value)


class CpuKernel:
    """Stands for Triton's `CompiledKernel`. Its `asm` and `metadata` are those for the chip."""

    function = packed_metadata = None

    def __init__(self, driver: Driver, src: Any, target: Any, options: Any, **_: Any) -> None:
        self.src, self.name = src, src.fn.__name__
        self._driver, self._target, self._options = driver, target, options
        self._ttirs = {bool(open_scopes): self._ttir(bool(open_scopes))}  # raises as a compile does
        self._codes: dict[bool, Code] = {}
        if driver.binaries is not None:
            driver.binaries.append(self._binary)

    def _ttir(self, checked: bool) -> str:
        backend, context = _backend(self._target)
        # With no assertions to feed, the sums that look for overflow are dead code.
        unused = {} if self._options["debug"] else {"sanitize_overflow": False}
        options = backend.parse_options(self._options | unused)
        functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
        try:
            with hints.kept(checked):
                module = self.src.make_ir(self._target, options, functions, modules, context)
        except Exception as error:
            filter_traceback(error)
            raise
        return _generic_text(backend.make_ttir(module, {}, options, FRONT_END_ARCH), context)

    def _code(self, checked: bool) -> Code:
        if checked not in self._codes:
            ttir = self._ttirs.pop(checked, None) or self._ttir(checked)
            # Configs that differ only in warps and stages have one TTIR, and so share a build.
            key = hashlib.sha256(f"{triton.__version__} {ttir}".encode()).hexdigest()
            lowering = VectorisedCheckedLowering if checked else Lowering
            address = native.kernel_address(self.name, key, lambda: ttir, lowering)
            makes_pointers = "tt.int_to_ptr" in ttir or "ptr<!tt.ptr" in ttir
            self._codes[checked] = Code(self.name, address, checked, makes_pointers)
        return self._codes[checked]

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        """After the grid come a stream, five handles and hooks, and the kernel's arguments."""
        try:
            grid = operator.index(x), operator.index(y), operator.index(z)
        except TypeError:
            raise TypeError(f"{self.name}: a grid is of integers, got {(x, y, z)}") from None
        kinds = self.src.signature
        _check_grid(self.name, grid)
        if self._driver.binaries is not None:
            self._check_fit()
        if min(grid) > 0:
            arguments = zip(kinds, kinds.values(), rest[6:], strict=True)
            parameters = [passed for argument in arguments for passed in _flattened(*argument)]
            self._driver.launch(self._code(bool(open_scopes)), grid, parameters)

    def _check_fit(self) -> None:
        needs = self._binary.metadata
        for what, needed, limit in [
            ("shared memory", needs["shared"], self._driver.chip.shared_bytes),
            ("tensor memory", needs.get("tmem_size") or 0, 512),
        ]:
            if needed > limit:
                raise OutOfResources(needed, limit, what)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *args, stream=None: self.run(*(*grid, 1, 1)[:3], *[None] * 6, *args)

    def launch_metadata(self, *_: Any) -> None:
        """It is for profilers of a GPU."""

    def _init_handles(self) -> None:
        """Programs call this before they read `n_regs`."""

    @cached_property
    def _compiled(self) -> Any:
        return triton.compile(self.src, self._target, self._options)

    @cached_property
    def _binary(self) -> Binary:
        return Binary(self._compiled.metadata_group)

    @property
    def n_regs(self) -> int:
        return self._binary.registers_and_stack()[0]

    @property
    def n_spills(self) -> int:
        return self._binary.registers_and_stack()[1] // 4

    def __getattr__(self, name: str) -> Any:
        if name not in ("asm", "metadata", "metadata_group", "hash", "kernel"):
            raise AttributeError(name)
        return getattr(self._compiled, name)


def _run_once(call: Callable[[], Any], quantiles: Sequence[float], **_: Any) -> list[float]:
    """A CPU's times say nothing of a GPU's, so all configs tie and the first that fits wins."""
    call()
    return [0.0] * len(quantiles)


class Driver:
    """One GPU of this chip, as Triton's runtime and `triton.testing` see it.

    If `binaries` is a list, kernels are also compiled for the chip, join it, and must fit.
    """

    def __init__(self, chip: Target, launch: Launch, binaries: list[Binary] | None) -> None:
        self.chip, self.launch, self.binaries = chip, launch, binaries
        properties = {"max_shared_mem": chip.shared_bytes, "max_num_regs": 65_536, "warpSize": 32}
        properties["multiprocessor_count"] = chip.multiprocessors
        self.utils = SimpleNamespace(get_device_properties=lambda device: dict(properties))

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        """There is only one."""

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(self.chip.arch, 10)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.chip.arch, 32)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        """There is no GPU's cache to flush between timed calls."""

    def clear_cache(self, cache: None) -> None:
        pass


def _active(driver: Driver, config: Any) -> Any:
    """Only tilegrad's own GPUs, real or simulated, still load binaries and launch them."""
    caller = sys._getframe(1)
    loads = caller.f_globals.get("__name__", "").startswith(("triton.backends", "triton.compiler"))
    return _real_driver(config) if loads and caller.f_code.co_name != "compile" else driver


def _overridden(name: str, value: Callable[[Any], Any]) -> property:
    """Hides an attribute of a class's instances, and leaves it in them for later."""
    return property(value, lambda self, new: vars(self).__setitem__(name, new))


@contextmanager
def redirected(driver: Driver) -> Iterator[None]:
    """Gives Triton this driver. What it compiles and tunes meanwhile is kept apart."""
    if triton.knobs.runtime.interpret:
        raise ValueError("TRITON_INTERPRET is set, so kernels would run in Triton's interpreter")
    mode = driver.chip.arch, driver.binaries is not None

    def apart(owner: Any, new: Callable[[], Any], *key: Any) -> Any:
        kept = vars(owner).setdefault("_on_the_cpu", {})
        return kept[mode, key] if (mode, key) in kept else kept.setdefault((mode, key), new())

    def timer(tuner: Any) -> Any:
        return tuner._do_bench if tuner._do_bench and not tuner.use_cuda_graph else _run_once

    attributes: list[tuple[type, str, Callable[[Any], Any]]] = [
        (JITFunction, "device_caches", lambda f: apart(f, lambda: defaultdict(f.create_binder))),
        (JITFunction, "compile", lambda f: partial(CpuKernel, driver)),
        # Checked mode tunes again, since that is what runs every config.
        (Autotuner, "cache", lambda tuner: apart(tuner, dict, bool(open_scopes))),
        (Autotuner, "cache_results", lambda tuner: False),  # a GPU would find them on the disk
        (Autotuner, "do_bench", timer),
    ]
    with ExitStack() as stack:
        stack.enter_context(patch.object(_CONFIG, "active", property(partial(_active, driver))))
        for owner, name, value in attributes:
            stack.enter_context(patch.object(owner, name, _overridden(name, value), create=True))
        yield
