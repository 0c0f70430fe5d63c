"""Changes of colour space."""

import re

from ...kernels.color import Matrix, plan_mix_channels
from ...kernels.dtypes import FLOATS, uint8
from ..dispatch import Call, Gradients, Op, apply
from ..tensor import Tensor
from .arguments import check_axes, tensor_argument
from .arrange import flip
from .join import stack
from .views import broadcast_to

_OP = "cvt_color"
_PACKED = re.compile("(RGBA?|BGRA?)2(RGB|BGR|GRAY|YUV)|(GRAY|YUV)2(RGB|BGR)")
_PLANAR = re.compile("(BT601_)?YUV2(RGB|BGR|GRAY)_(NV12|NV21|YU12|YV12)")

# Rows are outputs, and colours are in the order red, green, blue. The weights are ITU-R BT.601's.
_LUMA = 0.299, 0.587, 0.114
_TO_YUV = _LUMA, (-0.147108, -0.288804, 0.435912), (0.614777, -0.514799, -0.099978)
_FROM_YUV = (1.0, 0.0, 1.14), (1.0, -0.395, -0.581), (1.0, 2.032, 0.0)
_FROM_FULL_RANGE = (1.0, 0.0, 1.402), (1.0, -0.344, -0.714), (1.0, 1.772, 0.0)
_FROM_VIDEO_RANGE = (1.164, 0.0, 1.596), (1.164, -0.391, -0.813), (1.164, 2.018, 0.0)


class MixChannels(Op):
    matrix: Matrix
    shifts: tuple[float, ...]

    planner = plan_mix_channels

    def backward(self, call: Call, dy: Tensor) -> Gradients:
        transposed = tuple(zip(*self.matrix, strict=True))
        return (apply(MixChannels(transposed, (0.0,) * len(transposed)), dy),)


def _from_yuv(x: Tensor, matrix: Matrix, black: float, gray: float, target: str) -> Tensor:
    """`black` is the least Y, and `gray` the U and V of no colour."""
    rows = matrix[::-1] if target == "BGR" else matrix
    return apply(MixChannels(rows, tuple(-y * black - (u + v) * gray for y, u, v in rows)), x)


def _from_planes(x: Tensor, video_range: bool, target: str, order: str) -> Tensor:
    """Y, and below it one U and V for each 2 × 2 pixels: by turns, or one plane after the other."""
    count, rows, width, channels = x.shape
    if x.dtype != uint8 or channels != 1 or rows % 3 or width % 2:
        raise ValueError(
            f"{_OP}: {order} needs uint8 of (N, H * 3 / 2, W, 1) with an even H and W, "
            f"got {x.dtype} of {x.shape}"
        )
    half = rows // 3
    luma, chroma = x[:, : 2 * half], x[:, 2 * half :]
    if target == "GRAY":
        return luma
    if order.startswith("NV"):
        chroma = chroma.reshape(count, half, 1, width // 2, 1, 2).transpose(5, 0, 1, 2, 3, 4)
    else:
        chroma = chroma.reshape(count, 2, half, 1, width // 2, 1).swapaxes(0, 1)
    shape = count, half, 2, width // 2, 2
    planes = (0, 1) if order in ("NV12", "YU12") else (1, 0)
    u, v = (broadcast_to(chroma[i], shape) for i in planes)
    yuv = stack([luma.reshape(shape), u, v], 5).reshape(count, 2 * half, width, 3)
    matrix, black = (_FROM_VIDEO_RANGE, 16.0) if video_range else (_FROM_FULL_RANGE, 0.0)
    return _from_yuv(yuv, matrix, black, 128.0, target)


def cvt_color(inp: Tensor, mode: str = "") -> Tensor:
    """Converts (N, H, W, C) images, of floats or uint8, between colour spaces -> (N, H, W, C').

    `mode` is as OpenCV's: RGB, BGR, RGBA or BGRA to RGB, BGR, GRAY or YUV, as in "BGR2GRAY", or
    GRAY or YUV to RGB or BGR. Gray and Y are `0.299 R + 0.587 G + 0.114 B`, U is `0.492 (B - Y)`
    and V `0.877 (R - Y)`, each about 0.5, or 128 for uint8. Modes such as "YUV2RGB_NV12" take a
    camera's (N, H * 3 / 2, W, 1) in NV12, NV21, YU12 or YV12, with "BT601_" first for video range.

    >>> F.cvt_color(Tensor([[[[255, 0, 0]]]], "uint8"), "RGB2GRAY").tolist()
    [[[[76]]]]
    """
    x, name = tensor_argument(inp), str(mode).upper()
    check_axes(_OP, "the input", x, "N, H, W, C")
    if x.dtype not in FLOATS and x.dtype != uint8:
        raise TypeError(f"{_OP}: needs floats or uint8, got {x.dtype}")
    if planar := _PLANAR.fullmatch(name):
        return _from_planes(x, bool(planar[1]), planar[2], planar[3])
    if not _PACKED.fullmatch(name):
        raise ValueError(f'{_OP}: the mode must be like "RGB2GRAY" or "YUV2BGR_NV21", got {mode!r}')
    source, target = name.split("2")
    if x.shape[3] != (channels := 1 if source == "GRAY" else len(source)):
        raise ValueError(f"{_OP}: {name} needs (N, H, W, {channels}), got {x.shape}")
    gray = 128.0 if x.dtype == uint8 else 0.5
    if source == "GRAY":
        return broadcast_to(x, (*x.shape[:3], 3))
    if source == "YUV":
        return _from_yuv(x, _FROM_YUV, 0.0, gray, target)
    x, source = x[..., :3], source[:3]
    if target in ("RGB", "BGR"):
        return x if source == target else flip(x, 3)
    rows = tuple(row[::-1] if source == "BGR" else row for row in _TO_YUV)
    count = 1 if target == "GRAY" else 3
    return apply(MixChannels(rows[:count], (0.0, gray, gray)[:count]), x)
