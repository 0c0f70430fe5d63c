"""The IDX format, in which MNIST and its kin come."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file. Its bytes, not its name, say whether it is gzipped."""
    try:
        data = path.read_bytes()
        while data[:2] == b"\x1f\x8b":  # some servers compress a .gz once more
            data = gzip.decompress(data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) < 4:
        raise ValueError(f"{path} is truncated: it has {len(data)} bytes")
    if data[:2] != b"\0\0" or data[2] not in _DTYPES or not data[3]:
        raise ValueError(f"{path} is not an IDX file: it starts with {data[:8]!r}")
    dtype, start = np.dtype(_DTYPES[data[2]]), 4 + 4 * data[3]
    if len(data) < start:
        raise ValueError(f"{path} is truncated: it ends within its header")
    shape = struct.unpack(f">{data[3]}I", data[4:start])
    needed, found = math.prod(shape) * dtype.itemsize, len(data) - start
    if found != needed:
        fault = "is truncated" if found < needed else "is longer than its header says"
        raise ValueError(
            f"{path} {fault}: the shape {shape} takes {needed:,} bytes, and it has {found:,}"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape)
