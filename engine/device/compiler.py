"""Triton's compiler and launcher. Its private API is used here, in hints.py and in dropin.py."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources, PTXASError

from ...kernels.bodies import alone, is_body
from ...kernels.dtypes import TRITON_TYPES, DType, bool_
from ...kernels.layout import VECTOR_BYTES
from ...kernels.plan import Buffer, Const, Launch, Multiple
from .base import KernelFault

# What rules out one config of an autotuned kernel, and leaves the others to be tried.
UNFIT_CONFIG = (OutOfResources, CompileTimeAssertionFailure, PTXASError)

# The CPU reads the TTIR of this architecture, whose front end accepts float8, and which has no
# tensor descriptors of its own.
FRONT_END_ARCH = 89

_OWN_KERNELS = Launch.__module__.rpartition(".")[0] + "."


@dataclass(frozen=True)
class Parameter:
    """One run-time parameter of a compiled kernel, with what a launch passes for it."""

    name: str
    type: str
    value: Buffer | int | float
    written: bool


class Launcher(NamedTuple):
    """For `call(*grid, stream, *handles, *parameters)`. If `packed`, the last are one tuple."""

    call: Callable[..., None]
    handles: tuple[Any, ...]
    packed: bool


_loaded: list[Any] = []

# Triton's front end swaps the process's warning filters, and so takes one thread at a time. It is
# Python, and loses nothing by that.
_front_end = threading.Lock()


def _renew_lock() -> None:
    global _front_end
    _front_end = threading.Lock()  # the thread that held it is not in the child


os.register_at_fork(after_in_child=_renew_lock)

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def in_parallel(build: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Threads will do, since a compile spends its time in LLVM, ptxas or the C compiler."""
    if len(items) < 2:
        return [*map(build, items)]
    with ThreadPoolExecutor(cores()) as threads:
        try:
            results = threads.map(build, items)
        except RuntimeError:  # the main thread has ended, as it has in an exit handler
            results = map(build, items)
        return [*results]


class Specialization:
    """A kernel with all that is fixed when it is compiled: types, constants and alignments.

    Triton would specialise on the value of every integer. Here only the planner's `Const` and
    `Multiple` count, so a new size seldom costs a compile.
    """

    def __init__(self, launch: Launch) -> None:
        self.kernel, self.name, self.options = launch.kernel, launch.name, launch.options
        self.parameters: list[Parameter] = []
        self._wide = launch.wide
        # A user's kernel is left as Triton would compile it.
        self._is_own: bool = self.kernel.fn.__module__.startswith(_OWN_KERNELS)
        self._freezes = launch.frozen and self._is_own
        self._frozen: dict[int, int] = {}  # by the parameter's number
        self._constants: dict[tuple[int, ...], Any] = {}
        self._hints: dict[tuple[int, ...], Any] = {}
        self._signature = {}
        self._compiled: dict[int, Any] = {}
        _check_grid(self.name, launch.grid)
        self._entry, args = self.kernel, launch.args
        if is_body(launch):
            index = tl.int64 if launch.wide else tl.int32
            self._entry = alone
            args = {"arguments": launch, "BODY": self.kernel, "INDEX": index, "NAME": self.name}
        for p in self._entry.params:
            written = p.name in launch.writes
            self._signature[p.name] = self._declare(p.name, (p.num,), _passed(p, args), written)

    def _declare(self, name: str, path: tuple[int, ...], value: Any, written: bool) -> Any:
        """Notes one argument, and returns its type. A launch stands for its body's arguments."""
        if isinstance(value, Launch):
            body, args = "" if self._entry is alone else f"{value.name}.", value.args
            return tuple(
                self._declare(body + p.name, (*path, i), _passed(p, args), p.name in value.writes)
                for i, p in enumerate(value.kernel.params[1:])
            )
        if isinstance(value, tuple):
            labels = getattr(value, "_fields", None)
            names = [f"{name}.{labels[i]}" if labels else f"{name}[{i}]" for i in range(len(value))]
            types = [self._declare(names[i], (*path, i), x, written) for i, x in enumerate(value)]
            return type(value)(*types) if labels else tuple(types)
        if value is None or isinstance(value, Const):
            self._constants[path] = value and value.value
            return "constexpr"
        factor = 1
        if isinstance(value, Multiple):
            value, factor = value.value, value.of
            assert isinstance(value, Buffer) or value % factor == 0, f"{self.name}: {name}"
        if isinstance(value, Buffer) and value.by_value:
            kind = _type_name(value.dtype)
        elif isinstance(value, Buffer):
            kind = "*" + _type_name(value.dtype)
            factor = VECTOR_BYTES if value.layout.aligned else 1
        elif isinstance(value, float):
            kind = "fp32"
        else:
            kind = "i64" if self._wide else "i32"
            if self._freezes:
                self._frozen[len(self.parameters)] = value
        if factor > 1:
            self._hints[path] = [["tt.divisibility", factor]]
        self.parameters.append(Parameter(name, kind, value, written))
        return kind

    @cached_property
    def key(self) -> str:
        """Differs whenever the compiled code may, or the source lines that it names."""
        constants = [(path, _fingerprint(value)) for path, value in self._constants.items()]
        facts = (self._signature, constants, self._hints, sorted(self.options.items()))
        text = f"{triton.__version__} {_fingerprint(self._entry)} {facts}{self._frozen or ''}"
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def _options(self) -> dict[str, Any]:
        """Triton writes a test for overflow at each integer op, and drops it unless debugging."""
        return {"sanitize_overflow": bool(self.options.get("debug")), **self.options}

    def _source(self) -> Any:
        source = ASTSource(self._entry, self._signature, self._constants, self._hints)
        # Triton's own hash misses the bodies of functions inside a tuple, and serves stale code.
        source.hash = lambda: self.key
        source.make_ir = partial(self._make_ir, source.make_ir)
        return source

    def _make_ir(self, make_ir: Callable[..., Any], *args: Any) -> Any:
        with _front_end:
            module = make_ir(*args)
        if self._frozen:
            self._freeze(module, ir.builder(args[-1]))
        return module

    def _freeze(self, module: Any, builder: Any) -> None:
        """Starts the kernel with `tl.assume(parameter == value)` for each integer.

        Only LLVM acts on that, after Triton has laid out the tiles. Constants would tell Triton
        more of their alignment, and another layout adds up a sum in another order.
        """
        function = module.get_function(module.get_entry_func_name())
        builder.set_insertion_point_to_start(_entry_block(module, function))
        constant = builder.get_int64 if self._wide else builder.get_int32
        for number, value in self._frozen.items():
            builder.create_assume(builder.create_icmpEQ(function.args(number), constant(value)))

    def ttir(self) -> str:
        """The kernel's TTIR in MLIR's generic form."""
        target = GPUTarget("cuda", FRONT_END_ARCH, 32)
        backend, context = _backend(target)
        options = backend.parse_options({**self._options, "num_ctas": 1})
        functions = backend.get_codegen_implementation(options)
        modules = backend.get_module_map()
        module = self._source().make_ir(target, options, functions, modules, context)
        return _generic_text(backend.make_ttir(module, {}, options, target.arch), context)

    def binary(self, arch: int) -> Binary:
        """Compiles the kernel for this architecture, which needs no GPU."""
        if arch not in self._compiled:
            self._compiled[arch] = self._compile(arch)
        return Binary(self._compiled[arch].metadata_group)

    def _compile(self, arch: int) -> Any:
        build = partial(triton.compile, self._source(), GPUTarget("cuda", arch, 32))
        compiled = build(self._options)
        # ptxas may spill a few bytes to reach an occupancy of its own choosing.
        if self._is_own:
            registers, stack = Binary(compiled.metadata_group).registers_and_stack()
            for most in (168, 255) if stack else ():
                roomy = most > registers and build({**self._options, "maxnreg": most})
                if roomy and not Binary(roomy.metadata_group).registers_and_stack()[1]:
                    return roomy
        return compiled

    def load(self, arch: int) -> Launcher:
        """Compiles the kernel and loads it on the current GPU."""
        compiled = self._compiled.pop(arch, None) or self._compile(arch)
        # The launcher is built from this signature. With no tuples or constants in it, a launch
        # passes only what the GPU receives.
        flat = {f"p{i}": parameter.type for i, parameter in enumerate(self.parameters)}
        compiled.src = SimpleNamespace(signature=flat, constants={}, fn=self._entry)
        run = compiled.run  # loads the module, so it comes before `function` is read
        _loaded.append(compiled)  # the module would be unloaded with it
        handles = compiled.function, compiled.packed_metadata, None, None, None
        if run.global_scratch_size or run.profile_scratch_size:
            return Launcher(run, handles, False)
        # `run` is Python around a C function, whose arguments differ between Triton's versions.
        # One dry call shows them, and saves half of every launch's time.
        direct, passed, marks = run.launch, [], tuple(object() for _ in flat)
        run.launch = lambda *args: passed.extend(args[4:])
        run(1, 1, 1, 0, *handles, *marks)
        run.launch = direct
        packed = isinstance(passed[-1], tuple) and passed[-1] == marks
        count = len(passed) - (1 if packed else len(marks))
        return Launcher(direct, tuple(passed[:count]), packed)


def pruned_configs(tuner: Any, arguments: dict[str, Any], keywords: dict[str, Any]) -> list[Any]:
    """The configs of an autotuned kernel that its own `prune_configs_by` leaves."""
    tuner.nargs = arguments
    try:
        return list(tuner.prune_configs(keywords))
    finally:
        tuner.nargs = None


class Binary:
    """A compiled kernel, by the files that Triton's cache holds for it."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = {Path(name).suffix: Path(path) for name, path in files.items()}
        self.metadata: dict[str, Any] = json.loads(self._files[".json"].read_text())
        self.name: str = self.metadata["name"]
        self.key: str = self.metadata["hash"]
        self.arch: int = self.metadata["target"]["arch"]

    def ttir(self) -> str:
        """The TTIR that it was made from, in MLIR's generic form."""
        _, context = _backend(GPUTarget("cuda", self.arch, 32))
        return _generic_text(ir.parse_mlir_module(str(self._files[".ttir"]), context), context)

    def ttgir(self) -> str:
        return self._files[".ttgir"].read_text()

    def ptx(self) -> str:
        return self._files[".ptx"].read_text()

    def registers_and_stack(self) -> tuple[int, int]:
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", self._files[".cubin"]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
        return int(usage["REG"]), int(usage["STACK"])


def use_driver(folder: Path, cache: Path, on_load: Callable[[int, Binary], None]) -> None:
    """Makes Triton link against the libcuda in `folder`, and report each function it loads."""
    # A knob is also written to the environment, from where a child on a real GPU would take it.
    propagate, triton.knobs.propagate_env = triton.knobs.propagate_env, False
    triton.knobs.nvidia.libcuda_path, triton.knobs.cache.dir = str(folder), str(cache)
    triton.knobs.propagate_env = propagate
    triton.knobs.runtime.kernel_load_end_hook.add(
        lambda module, function, name, files, key: on_load(function, Binary(files))
    )


def activate_driver(api: Any) -> None:
    """Gives Triton a CUDA driver that asks `api`, not torch, for the device and the stream."""
    driver = CudaDriver()
    driver.get_current_device = api.cuda.current_device
    driver.get_current_stream = api._C._cuda_getCurrentRawStream
    driver.get_device_capability = api.cuda.get_device_capability
    triton.runtime.driver.set_active(driver)


def _passed(parameter: Any, args: dict[str, Any]) -> Any:
    value = args[parameter.name]
    return Const(value) if parameter.is_constexpr and not isinstance(value, Const) else value


def _type_name(dtype: DType) -> str:
    name = "u1" if dtype == bool_ else str(TRITON_TYPES[dtype].name)
    return name.replace("uint", "u").replace("int", "i")


def _check_grid(name: str, grid: tuple[int, int, int]) -> None:
    """CUDA's limits, and that of Triton's launcher, which beyond it silently launches nothing."""
    if max(grid[1:]) > 65_535 or math.prod(grid) >= 2**31:
        raise KernelFault(
            f"{name}: the grid {grid} is too large: CUDA allows 65,535 programs along axes 1 "
            "and 2, and fewer than 2**31 in all"
        )


def _fingerprint(constant: Any) -> Any:
    if isinstance(constant, tuple):
        return tuple(map(_fingerprint, constant))
    if isinstance(constant, triton.JITFunction):  # Triton's key has its line, but not its file
        return constant.cache_key, _files(constant)
    return getattr(constant, "cache_key", None) or repr(constant)


@lru_cache(1024)
def _files(function: Any) -> list[str]:
    return sorted({x.fn.__code__.co_filename for x in functions_in(function)})


def functions_in(function: Any) -> list[Any]:
    """A Triton function, and all that its source names, directly or through others."""
    found = [function]
    for caller in found:
        names, scope = caller.fn.__code__.co_names, caller.fn.__globals__
        named = [scope.get(name) for name in names]
        modules = [vars(x) for x in named if isinstance(x, ModuleType)]
        for x in (*named, *(module.get(name) for module in modules for name in names)):
            if isinstance(x, triton.JITFunction) and x not in found:
                found.append(x)
    return found


def _entry_block(module: Any, function: Any) -> Any:
    """The bindings reach a block only from an op in it."""
    blocks: list[Any] = []
    module.walk(lambda op: blocks.append(op.get_block()))
    first = function.args(0).id()
    return next(x for x in blocks if x and x.get_num_arguments() and x.arg(0).id() == first)


def _backend(target: Any) -> tuple[Any, Any]:
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return backend, context


def _generic_text(module: Any, context: Any) -> str:
    # The bindings have no switch for the generic form, but a module that fails to verify is
    # printed in it, and an attribute with no dialect makes it fail.
    module.set_attr("generic", ir.builder(context).get_int32_attr(1))
    return str(module)
