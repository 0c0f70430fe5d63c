"""Transforms of samples. Images are NumPy arrays of (height, width, channels) or (height, width).

`order` names the fields of a sample, and is ("image",) by default. A "mask", xyxy "boxes", xy
"coords", (x, y, visible) "keypoints" and lists of "polygons" move with the image. Fields whose
names end in "category" or "info", and those past the end of `order`, pass through.
"""

from ...engine.exports import publish as _publish
from .base import Compose as Compose
from .base import Transform as Transform
from .color import ColorJitter as ColorJitter
from .color import Normalize as Normalize
from .geometry import CenterCrop as CenterCrop
from .geometry import Pad as Pad
from .geometry import RandomCrop as RandomCrop
from .geometry import RandomHorizontalFlip as RandomHorizontalFlip
from .geometry import RandomResizedCrop as RandomResizedCrop
from .geometry import RandomVerticalFlip as RandomVerticalFlip
from .geometry import Resize as Resize
from .geometry import ToMode as ToMode

_publish(globals())
