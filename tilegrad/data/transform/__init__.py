"""Transforms of samples. Images are NumPy arrays of (height, width, channels) or (height, width).

`order` names the fields of a sample, and is ("image",) by default. A "mask", xyxy "boxes", xy
"coords", (x, y, visible) "keypoints" and lists of "polygons" move with the image. Fields whose
names end in "category" or "info", and those past the end of `order`, pass through.
"""

from .base import Compose, Transform
from .color import ColorJitter, Normalize
from .geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
    ToMode,
)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "Normalize",
    "Pad",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToMode",
    "Transform",
]
