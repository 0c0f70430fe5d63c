"""Reads PyTorch's .pth files, through its own loader for weights, which runs no code."""

import io
import re
import warnings
import zipfile
from typing import Any

import torch

from .foreign import to_host


def read_pth(data: bytes) -> Any:
    """The saved value, with arrays for its tensors. Every fault is a `ValueError`."""
    try:
        if data.startswith(b"PK"):
            _check_archive(data)
        with warnings.catch_warnings(action="ignore"):  # of the pickle's protocol
            saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return _with_arrays(saved, {})
    except Exception as error:  # a damaged file can raise nearly anything
        # torch's own message advises running the file's code.
        if asked := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"it asks for {asked[1]}, and only weights are read from a .pth file: "
                "save a state_dict() instead"
            ) from None
        reason = "its pickle is invalid" if "weights_only" in str(error) else f"{error!s:.200}"
        raise ValueError(
            f"it is truncated, damaged or not a .pth file of weights: {reason}"
        ) from None


def _check_archive(data: bytes) -> None:
    """torch checks neither the sizes that the archive claims nor its checksums."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if not any(member.filename.endswith("/data.pkl") for member in members):
            raise ValueError("it is a zip archive with no data.pkl")
        # torch does not compress, and compressing weights again hardly halves them.
        if (claimed := sum(member.file_size for member in members)) > 20 * len(data):
            raise ValueError(f"it claims {claimed:,} bytes, and has {len(data):,}")
        # torch can be told to write no checksums.
        if any(member.CRC for member in members) and (bad := archive.testzip()):
            raise ValueError(f"the checksum of {bad} does not match")


def _with_arrays(x: Any, done: dict[int, Any]) -> Any:
    if id(x) not in done:
        if isinstance(x, torch.Tensor):
            done[id(x)] = to_host(x)
        elif isinstance(x, dict):
            done[id(x)] = {key: _with_arrays(value, done) for key, value in x.items()}
        elif isinstance(x, list | tuple):
            items = [_with_arrays(item, done) for item in x]
            done[id(x)] = items if isinstance(x, list) else tuple(items)
        else:
            return x
    return done[id(x)]
