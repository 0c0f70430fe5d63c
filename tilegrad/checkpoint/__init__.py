"""`save` and `load`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..data.limits import memory
from ..engine.container import TOO_DEEP, is_safetensors, pieces, unpack
from ..engine.device import DeviceLike, get_device
from ..engine.files import File, read_bytes, write_bytes
from .pickles import ADMITTED, built, read_pickle
from .shards import find_weights, is_index, read_shards
from .tree import flatten, unflatten

__all__ = ["load", "save"]

Location = DeviceLike | Mapping[str, DeviceLike] | Callable[[str], DeviceLike]

# How PyTorch's files start: as a zip archive, or before version 1.6 with this pickled number.
_ZIP, _OLD_TORCH = b"PK\x03\x04", b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


def save(obj: Any, f: File) -> None:
    """Saves nested dicts, lists and tuples of tensors, arrays and plain values, as safetensors.

        save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}, path)

    `f` is a path or a binary file. A file at that path stays whole until the new one is on disk.

    >>> tilegrad.save({"epoch": 3, "weight": np.ones(2)}, "state.safetensors")
    >>> tilegrad.load("state.safetensors")["epoch"]
    3
    """
    if not (isinstance(f, str | os.PathLike) or hasattr(f, "write")):
        raise TypeError(
            f"save: takes the object and then a path or a binary file, not a {type(f).__name__}"
        )
    write_bytes(f, *pieces(*flatten(obj)))


def load(f: File, map_location: Location = None) -> Any:
    """Reads what `save` wrote, a plain safetensors file, or PyTorch's or MegEngine's weights.

    `f` may also be the index of weights in several files, or the folder of a model from a hub.
    What was saved as a tensor comes back on the default device, or on `map_location`: a device, or
    a dict or function from the saved device's name to one. Other programs' files give NumPy arrays.
    No code in a file is run, and a damaged file raises `ValueError`.
    """
    if isinstance(f, str | os.PathLike) and Path(f).expanduser().is_dir():
        f = find_weights(Path(f).expanduser())
    try:
        name, data = _whole(f)
        if is_safetensors(data) or not is_index(data):
            return _read(name, data, map_location)
        return read_shards(name, data, lambda path: _read(*_whole(path), map_location))
    except MemoryError as error:
        reason = str(error) or "there is no memory for it twice over"
        shown = f if isinstance(f, str | os.PathLike) else getattr(f, "name", "the file")
        raise MemoryError(f"cannot load {shown}: {reason}") from None


def _whole(f: File) -> tuple[str, bytes]:
    """A file and its contents are held together, and the system may kill before it refuses."""
    size = Path(f).expanduser().stat().st_size if isinstance(f, str | os.PathLike) else 0
    if size > (limit := memory() // 2):
        raise MemoryError(f"a file has {size:,} bytes, and the limit is {limit:,}, half the memory")
    return read_bytes("load", f)


def _read(name: str, data: bytes, map_location: Location) -> Any:
    try:
        if not is_safetensors(data):
            return _read_foreign(data)
        tree, arrays = unpack(data)
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None

    def place(saved: str) -> DeviceLike:
        if isinstance(map_location, Mapping):
            return map_location.get(saved)
        return get_device(map_location(saved) if callable(map_location) else map_location)

    if isinstance(tree, dict) and "graph" in tree:
        raise ValueError(f"cannot load {name}: it is a saved graph: use tilegrad.jit.load_graph")
    if tree is None:
        copies = {id(x): x.copy() for x in {id(x): x for x in arrays.values()}.values()}
        return {key: copies[id(x)] for key, x in arrays.items()}  # tied arrays stay one
    try:
        return unflatten(tree, arrays, place)
    except RecursionError:
        raise ValueError(f"cannot load {name}: it {TOO_DEEP}") from None
    except LookupError as error:
        raise ValueError(
            f"cannot load {name}: its contents are listed wrongly: {error!r}"
        ) from None


def _read_foreign(data: bytes) -> Any:
    if data.startswith(_ZIP) or _OLD_TORCH in data[:32]:
        from ..engine.device.pth import read_pth  # it imports torch

        return read_pth(data, ADMITTED, built)
    if data.startswith(b"\x80"):
        return read_pickle(data)
    if len(data) < 9:
        raise ValueError(f"it is truncated: it has {len(data)} bytes")
    raise ValueError(
        f"it is not safetensors, a .pth file or a pickle: it starts with {data[:24]!r}"
    )
