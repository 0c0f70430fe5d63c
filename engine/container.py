"""The file: safetensors, with a version, a tree in JSON and a checksum in its metadata.

Files that a release wrote must open in every later one. A change takes a new version number, and
the reading of the old ones stays.
"""

import hashlib
import json
import math
from typing import Any

import ml_dtypes
import numpy as np

VERSION = 1
_KEYS = _VERSION, _TREE, _CHECKSUM = "tilegrad.version", "tilegrad.tree", "tilegrad.sha256"
LONGEST_HEADER = 100_000_000  # that the safetensors library reads
DEEPEST = 200  # of a nesting, since JSON's readers and writers recurse
TOO_DEEP = f"is nested too deeply: the limit is {DEEPEST}"

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}

Arrays = dict[str, np.ndarray]


def _checksum(tree: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def pieces(tree: Any, arrays: Arrays) -> list[Any]:
    """The file's header, and then the arrays' own memory. The library would copy that twice."""
    arrays = {k: x.astype(x.dtype.newbyteorder("="), "C", copy=False) for k, x in arrays.items()}
    text = json.dumps(tree, separators=(",", ":"), allow_nan=False)
    metadata = {_VERSION: str(VERSION), _TREE: text, _CHECKSUM: _checksum(text, arrays)}
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata}
    data, end = [], 0
    # With the widest elements first, each array is aligned.
    for name, x in sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])):
        place = [end, end := end + x.nbytes]
        header[name] = {"dtype": codes[x.dtype], "shape": x.shape, "data_offsets": place}
        data.append(x.reshape(-1).view(np.uint8).data)
    head = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    if len(head) > LONGEST_HEADER:
        raise ValueError(
            f"save: the names and plain values take {len(head):,} bytes, and the limit is "
            f"{LONGEST_HEADER:,}: put long lists in arrays"
        )
    head += b" " * (-len(head) % 8)
    return [len(head).to_bytes(8, "little") + head, *data]


def pack(tree: Any, arrays: Arrays) -> bytes:
    return b"".join(pieces(tree, arrays))


def is_safetensors(data: bytes) -> bool:
    """The format has no magic number: it starts with the length of a JSON object, and then that."""
    return data[8:9] == b"{" and data[4:8] == bytes(4)


def _parsed(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"it {TOO_DEEP}") from None
    except ValueError as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None


def _views(entries: dict[str, Any], body: memoryview) -> Arrays:
    """The library would copy the arrays, and abort the process if memory were short for that."""
    arrays, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name} has the dtype {entry['dtype']}, which is not supported")
        shape, start = entry["shape"], end
        sizes_are_whole = all(type(n) is int and n >= 0 for n in shape)
        end += math.prod(shape) * dtype.itemsize if sizes_are_whole else 0
        if not sizes_are_whole or entry["data_offsets"] != [start, end] or end > len(body):
            raise ValueError(f"it is truncated or damaged: {name} is not where its header says")
        arrays[name] = np.frombuffer(body[start:end], dtype).reshape(shape)
    if end < len(body):
        raise ValueError(
            f"it is truncated or damaged: {len(body) - end:,} bytes belong to no array"
        )
    return dict(sorted(arrays.items()))


def unpack(data: bytes) -> tuple[Any, Arrays]:
    """The tree, or None for a plain safetensors file, and the arrays, as views of `data`."""
    end = 8 + int.from_bytes(data[:8], "little")
    if end > len(data):
        raise ValueError(f"it is truncated: its header takes {end:,} bytes of its {len(data):,}")
    if end - 8 > LONGEST_HEADER:
        raise ValueError(f"its header takes {end - 8:,} bytes, and the limit is {LONGEST_HEADER:,}")
    entries = _parsed(data[8:end])
    metadata = entries.pop("__metadata__", None) or {}
    if not (isinstance(metadata, dict) and all(type(x) is str for x in metadata.values())):
        raise ValueError("it is truncated or damaged: its metadata is not text")
    version = metadata.get(_VERSION, "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"it has format version {version}, and this tilegrad reads up to {VERSION}: upgrade it"
        )
    try:
        arrays = _views(entries, memoryview(data)[end:])
    except (LookupError, TypeError) as error:
        raise ValueError(f"it is truncated or damaged: its header has {error!r}") from None
    if not any(key in metadata for key in _KEYS):
        # Of tied tensors, safetensors' `save_model` keeps one, and notes it for the others.
        tied = {k: arrays[kept] for k, kept in metadata.items() if kept in arrays and k != "format"}
        return None, tied | arrays
    tree = metadata.get(_TREE, "")
    if version != str(VERSION) or metadata.get(_CHECKSUM) != _checksum(tree, arrays):
        raise ValueError("it is damaged: its checksum does not match its contents")
    return _parsed(tree), arrays
