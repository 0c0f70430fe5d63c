"""Data sets, samplers, transforms and loaders."""

from ..engine.exports import publish as _publish
from . import dataset, transform
from .collator import Collator as Collator
from .device_loader import DeviceLoader as DeviceLoader
from .loader import DataLoader as DataLoader
from .sampler import Infinite as Infinite
from .sampler import MapSampler as MapSampler
from .sampler import RandomSampler as RandomSampler
from .sampler import ReplacementSampler as ReplacementSampler
from .sampler import Sampler as Sampler
from .sampler import SequentialSampler as SequentialSampler

_publish(globals(), dataset, transform)
