"""The IDX format, in which MNIST and its kin come."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from .limits import check_fits

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MOST_LAYERS = 4  # some servers compress a .gz once more


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file. Its bytes, not its name, say whether it is gzipped."""
    try:
        with path.open("rb") as raw:
            file: Any = raw
            for _ in range(_MOST_LAYERS + 1):
                if file.peek(2)[:2] != b"\x1f\x8b":
                    return _read(path, file)
                file = gzip.GzipFile(fileobj=file, mode="rb")
            raise ValueError(f"{path} is gzipped over and over: the limit is {_MOST_LAYERS} times")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _read(path: Path, file: Any) -> np.ndarray:
    if len(start := file.read(4)) < 4:
        raise ValueError(f"{path} is truncated: it has {len(start)} bytes")
    if start[:2] != b"\0\0" or start[2] not in _DTYPES or not start[3]:
        raise ValueError(f"{path} is not an IDX file: it starts with {start + file.read(4)!r}")
    if len(sizes := file.read(4 * start[3])) < 4 * start[3]:
        raise ValueError(f"{path} is truncated: it ends within its header")
    dtype, shape = np.dtype(_DTYPES[start[2]]), struct.unpack(f">{start[3]}I", sizes)
    needed, data = math.prod(shape) * dtype.itemsize, bytearray()
    # In pieces, since the header may claim too much and an archive may hold too much.
    while piece := file.read(min(1 << 24, needed + 1 - len(data))):
        data += piece
        if len(data) >= 1 << 24:
            check_fits(path, needed, 4)
    takes = f"the shape {shape} takes {needed:,} bytes"
    if len(data) < needed:
        raise ValueError(f"{path} is truncated: {takes}, and it has {len(data):,}")
    if len(data) > needed:
        raise ValueError(f"{path} is longer than its header says: {takes}")
    return np.frombuffer(data, dtype).reshape(shape)
