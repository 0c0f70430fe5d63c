"""Finds the pictures in a folder, and decodes them with Pillow. Every fault is a `ValueError`."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from .limits import memory

_FORMATS = {
    "PNG": ".png",
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "PPM": ".ppm .pgm .pbm .pnm",
}
_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
_USUAL_SIDE = 64

Size = tuple[int, int]  # height and width


class _NoWhite(Exception):
    """Pixels of no known range, which a conversion to bytes would turn black."""


def is_picture(path: str | Path) -> bool:
    return os.path.splitext(path)[1].lower() in _SUFFIXES


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if not _is_hidden(x.name) and x.is_dir())


def walk(folder: Path) -> Iterator[str]:
    """The files at any depth that are not hidden, in sorted order. No folder is entered twice."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for place, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(place))
        folders[:] = sorted(
            x for x in folders if not _is_hidden(x) and os.path.realpath(f"{place}/{x}") not in seen
        )
        yield from (os.path.join(place, name) for name in sorted(files) if not _is_hidden(name))


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=[*_FORMATS]) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is too large: {error}") from None
    except _NoWhite:
        raise ValueError(
            f"{path} has float or signed pixels, which set no white: save it with 8 or 16 bits"
        ) from None
    except Exception as error:  # a damaged file can raise nearly anything
        reason = getattr(error, "strerror", None) or f"it is damaged or no picture ({error})"
        raise ValueError(f"cannot read {path}: {reason}") from None


def read_picture(path: str, channels: int = 3, size: Size | None = None) -> np.ndarray:
    """Upright, in uint8, as (height, width, channels): grey, or red, green and blue."""
    with _opened(path) as image:
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise _NoWhite
        if size:  # a large JPEG decodes much faster to a fraction of its size
            image.draft(None, (2 * max(size), 2 * max(size)))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image
        return np.atleast_3d(np.asarray(image))


def usual_shape(paths: Sequence[str]) -> tuple[int, int, int]:
    """Grey if all pictures are, and their commonest size, shrunk to a side of 64 at most."""
    sizes, modes = Counter[Size](), set()
    for path in paths:
        with _opened(path) as image:
            # Asking a PNG for its EXIF data would decode it.
            turned = "exif" in image.info and image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
            sizes[image.size if turned else image.size[::-1]] += 1
            modes.add(Image.getmodebase(image.mode))
    size = max(sorted(sizes), key=sizes.__getitem__)
    if sizes[size] < len(paths) / 2:  # no shape is the usual one
        size = (max(size), max(size))
    shrink = min(1, _USUAL_SIDE / max(size))
    height, width = (max(1, round(side * shrink)) for side in size)
    return 1 if modes == {"L"} else 3, height, width


def read_pictures(paths: Sequence[str], shape: Sequence[int]) -> np.ndarray:
    """All of them as (N, channels, height, width): in a temporary file, if they are many."""
    channels, height, width = shape
    whole, nbytes = (len(paths), *shape), len(paths) * channels * height * width
    if nbytes <= memory() // 8:
        pixels = np.empty(whole, np.uint8)
    else:
        with tempfile.TemporaryFile() as file:
            try:
                os.posix_fallocate(file.fileno(), 0, nbytes)
            except OSError:
                raise ValueError(
                    f"the pictures take {nbytes:,} bytes, more than {tempfile.gettempdir()} has "
                    "room for: lower --image-size, or name another folder in TMPDIR"
                ) from None
            pixels = np.memmap(file, np.uint8, "r+", shape=whole)

    def read(start: int) -> int:
        for i, path in enumerate(some := paths[start : start + 64], start):
            pixels[i] = read_picture(path, channels, (height, width)).transpose(2, 0, 1)
        return len(some)

    # In threads, since Pillow decodes without the interpreter's lock.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    with tqdm(desc="reading", total=len(paths), unit=" pictures", leave=False, disable=None) as bar:
        try:
            for done in pool.map(read, range(0, len(paths), 64)):
                bar.update(done)
        finally:
            pool.shutdown(cancel_futures=True)
    return pixels
