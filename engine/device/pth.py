"""Reads PyTorch's .pth files, through its own loader for weights, which runs no code."""

import io
import re
import threading
import warnings
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import torch

from .foreign import to_host

_LOADING = threading.Lock()  # torch has one list of what a file may name


def read_pth(data: bytes, admitted: Mapping[str, Any], finish: Callable[..., Any]) -> Any:
    """The saved value, with arrays for its tensors. Every fault is a `ValueError`.

    `admitted` has stand-ins for the further names that the file may use. `finish(saved, convert)`
    replaces them, and converts what it does not know.
    """
    try:
        if data.startswith(b"PK"):
            _check_archive(data)
        # The warnings are of the pickle's protocol.
        with _LOADING, warnings.catch_warnings(action="ignore"):
            with torch.serialization.safe_globals([(x, name) for name, x in admitted.items()]):
                saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            return finish(saved, _as_array)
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


def _as_array(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if (name := str(x.dtype).removeprefix("torch.")).startswith("float8"):
        return to_host(x.view(torch.uint8)).view(getattr(ml_dtypes, name))
    return to_host(x.dequantize() if x.is_quantized else x)
