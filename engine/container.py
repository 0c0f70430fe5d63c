"""The file: safetensors, with a version, a tree in JSON and a checksum in its metadata.

Files that a release wrote must open in every later one. A change takes a new version number, and
the reading of the old ones stays.
"""

import hashlib
import json
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

VERSION = 1
_KEYS = _VERSION, _TREE, _CHECKSUM = "tilegrad.version", "tilegrad.tree", "tilegrad.sha256"
_LONGEST_HEADER = 100_000_000  # that the safetensors library reads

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
    if len(head) > _LONGEST_HEADER:
        raise ValueError(
            f"save: the names and plain values take {len(head):,} bytes, and the limit is "
            f"{_LONGEST_HEADER:,}: put long lists in arrays"
        )
    head += b" " * (-len(head) % 8)
    return [len(head).to_bytes(8, "little") + head, *data]


def pack(tree: Any, arrays: Arrays) -> bytes:
    return b"".join(pieces(tree, arrays))


def is_safetensors(data: bytes) -> bool:
    """The format has no magic number: it starts with the length of a JSON object, and then that."""
    return data[8:9] == b"{" and data[4:8] == bytes(4)


def unpack(data: bytes) -> tuple[Any, Arrays]:
    """The tree, or None for a plain safetensors file, and the arrays."""
    end = 8 + int.from_bytes(data[:8], "little")
    if end > len(data):
        raise ValueError(f"it is truncated: its header takes {end:,} bytes of its {len(data):,}")
    try:
        entries = safetensors.deserialize(data)
        metadata = json.loads(data[8:end]).get("__metadata__") or {}
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None
    version = metadata.get(_VERSION, "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"it has format version {version}, and this tilegrad reads up to {VERSION}: upgrade it"
        )
    arrays = {}
    for name, entry in sorted(entries):
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name} has the dtype {entry['dtype']}, which is not supported")
        arrays[name] = np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
    if not any(key in metadata for key in _KEYS):
        # Of tied tensors, safetensors' `save_model` keeps one, and notes it for the others.
        tied = {k: arrays[kept] for k, kept in metadata.items() if kept in arrays and k != "format"}
        return None, tied | arrays
    tree = metadata.get(_TREE, "")
    if version != str(VERSION) or metadata.get(_CHECKSUM) != _checksum(tree, arrays):
        raise ValueError("it is damaged: its checksum does not match its contents")
    return json.loads(tree), arrays
