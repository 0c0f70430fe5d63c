"""Builds C into shared libraries, and keeps them in a per-user cache on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).parent

_DIGEST_BYTES = 32


class BuildError(RuntimeError):
    """The C compiler is missing, or failed."""


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tilegrad-")


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("TILEGRAD_CACHE_DIR") or base / "tilegrad").absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    advice = "set TILEGRAD_CACHE_DIR to keep compiled kernels between runs"
    warnings.warn(f"cannot write to {folder}: {advice}", stacklevel=1)
    return Path(_scratch_folder().name)


@functools.cache
def processor_features() -> str:
    """What `-march=native` depends on. Machines that share a home folder may differ in it."""
    fields = ("model name", "flags", "Features", "CPU part")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return str((platform.machine(), sorted({line for line in lines if line.startswith(fields)})))


@functools.cache
def _own_digest() -> str:
    """Covers the lowering, its C files and the flags below."""
    files = sorted(path for path in HERE.iterdir() if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _compiler() -> list[str]:
    asked = shlex.split(os.environ.get("CC", ""))
    for command in [asked] if asked else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    looked = (
        f"CC names {asked[0]}, which was not found"
        if asked
        else "none of cc, gcc and clang was found"
    )
    raise BuildError(f"tilegrad needs a C compiler, but {looked}. Install gcc or clang, or set CC")


def _compile(name: str, source: str, flags: tuple[str, ...], out: Path) -> None:
    x86 = platform.machine() == "x86_64"
    native = ["-march=native", "-mprefer-vector-width=512"] if x86 else ["-mcpu=native"]
    # Integers wrap and floats round after every op, as they do in Triton.
    exact = ["-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    command = [
        *_compiler(),
        "-shared",
        "-fPIC",
        "-fno-plt",
        "-pipe",
        "-w",
        "-O2",
        "-ftree-vectorize",
    ]
    command += ["-fno-tree-ter"]  # which would undo the interleaving of prelude.h
    command += [*native, *exact, f"-I{HERE}", "-xc", "-", "-o", str(out), *flags]
    # In a group of its own, it outlives a Ctrl-C that the program handles.
    done = subprocess.run(command, input=source, capture_output=True, text=True, process_group=0)
    if done.returncode:
        raise BuildError(f"{command[0]} failed to compile {name}:\n{done.stderr[-2000:]}")


def _is_whole(path: Path) -> bool:
    """An entry ends with its own checksum. Loading a truncated library would crash the process."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _entry(name: str, suffix: str, key: str, make: Callable[[Path], object]) -> Path:
    """A file of the cache, which `make` writes if it is not there."""
    identity = hashlib.sha256(f"{key} {_own_digest()}".encode()).hexdigest()
    path = cache_folder() / f"{name}-{identity[:32]}{suffix}"
    if not _is_whole(path):
        # It is made aside and renamed, so other processes see all of it or nothing.
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="building-") as folder:
            make(draft := Path(folder, path.name))
            data = draft.read_bytes()
            draft.write_bytes(data + hashlib.sha256(data).digest())
            draft.replace(path)
    return path


def kept_source(name: str, key: str, source: Callable[[], str]) -> str:
    """The C for `key`. `source` is called only if the cache does not have it."""
    path = _entry(name, ".c", key, lambda draft: draft.write_bytes(source().encode()))
    return path.read_bytes()[:-_DIGEST_BYTES].decode()


def build(name: str, source: str, flags: tuple[str, ...] = ()) -> Path:
    """The library of this C. Kernels that differ only on a GPU have the same C, and share one."""
    key = f"{source} {flags} {processor_features()}"
    return _entry(name, ".so", key, functools.partial(_compile, name, source, flags))


def load(path: Path, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path), mode)
    except OSError as error:
        advice = "if its folder forbids running code, set TILEGRAD_CACHE_DIR to another"
        raise BuildError(f"cannot load a compiled kernel: {error} ({advice})") from error
