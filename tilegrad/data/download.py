"""Fetches a data set's files. A file appears only once it is whole and has the right checksum."""

import hashlib
import shutil
import tarfile
import urllib.request
import zlib
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path

from tqdm import tqdm

from ..engine.files import replacing


def md5_of(path: Path) -> str:
    """MD5 is what the data sets' authors publish."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def download(url: str, path: Path, md5: str, timeout: float) -> None:
    """Does nothing if the right file is there. `timeout` is the longest silence, in seconds."""
    if path.is_file() and md5_of(path) == md5:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with replacing(path) as file, urllib.request.urlopen(url, timeout=timeout) as response:
            size = response.length
            with tqdm(desc=path.name, total=size, unit="B", unit_scale=True, disable=None) as bar:
                while chunk := response.read(1 << 16):
                    file.write(chunk)
                    digest.update(chunk)
                    bar.update(len(chunk))
            if size is not None and file.tell() < size:
                raise OSError(f"the connection ended after {file.tell():,} of {size:,} bytes")
            if digest.hexdigest() != md5:
                raise OSError(f"its MD5 checksum is {digest.hexdigest()}, and should be {md5}")
    except (OSError, HTTPException) as error:
        raise OSError(
            f"cannot download {url}: {error}. You can fetch it yourself and put it at {path}"
        ) from None


def unpack(archive: Path, names: Iterable[str], folder: Path) -> None:
    """Takes these files from the archive's folder of the same name. It chooses no path itself."""
    wanted = {f"{folder.name}/{name}" for name in names}
    folder.mkdir(exist_ok=True)
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.name in wanted and (source := tar.extractfile(member)):
                    with replacing(folder.parent / member.name) as file:
                        shutil.copyfileobj(source, file)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise ValueError(f"{archive} is truncated or damaged: {error}") from None
