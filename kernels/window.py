"""The geometry of a window that slides over an image, for convolution and pooling."""

from typing import NamedTuple

Pair = tuple[int, int]

CHANNELS_LAST = (0, 2, 3, 1)  # the axes of an NCHW shape, from slowest to fastest


class Window(NamedTuple):
    """Each field is for (height, width)."""

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair = (1, 1)

    def positions(self, height: int, width: int) -> Pair:
        """How many times the window fits down and across an image. Below 1 if it does not."""
        down, across = (
            (n + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for n, size, stride, padding, dilation in zip((height, width), *self, strict=True)
        )
        return down, across
