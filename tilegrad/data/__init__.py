"""Data sets, samplers, transforms and loaders."""

from . import dataset, transform
from .collator import Collator
from .device_loader import DeviceLoader
from .loader import DataLoader
from .sampler import (
    Infinite,
    MapSampler,
    RandomSampler,
    ReplacementSampler,
    Sampler,
    SequentialSampler,
)

__all__ = [
    "Collator",
    "DataLoader",
    "DeviceLoader",
    "Infinite",
    "MapSampler",
    "RandomSampler",
    "ReplacementSampler",
    "Sampler",
    "SequentialSampler",
    "dataset",
    "transform",
]
