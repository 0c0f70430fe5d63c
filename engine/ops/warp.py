"""Warping images."""

from typing import Any

from ...kernels import warp as kernels
from ...kernels.dtypes import FLOATS, bool_, float32, int32
from ...kernels.plan import Buffer, Plan
from ...kernels.window import Pair
from ..dispatch import Op, apply, is_recorded
from ..tensor import Tensor
from .arguments import as_choice, as_pair, check_images, check_integers, tensor_argument
from .copies import astype
from .creation import arange
from .pointwise import Pointwise, clip, floor, round_half_even, where
from .take import RowNumbers, take, take_pixels

BORDERS = {
    name: Pointwise(getattr(kernels, name))
    for name in ("replicate", "constant", "reflect", "reflect_101", "wrap")
}


class Warp(Op):
    """One launch, for when no gradient is wanted, as in augmentation."""

    size: Pair
    border: str
    linear: bool

    def plan(self, plan: Plan, x: Buffer, matrices: Buffer, fill: Buffer) -> Buffer:
        border = BORDERS[self.border].function
        return kernels.plan_warp(plan, x, matrices, fill, self.size, border, self.linear)

    def _points(self, matrices: Tensor) -> Tensor:
        """The (x, y) that each pixel samples, as (N, 2, H, W)."""
        if matrices.ndim == 4:
            points = matrices.transpose(0, 3, 1, 2)
            return points if self.linear else round_half_even(points)
        i, j = (arange(n, dtype=float32, device=matrices.device) for n in self.size)
        terms = matrices[..., None, None]
        points = terms[:, :, 0] * j + terms[:, :, 1] * i[:, None] + terms[:, :, 2]
        return points[:, :2] / points[:, 2:] if points.shape[1] == 3 else points

    def composed(self, x: Tensor, matrices: Tensor, fill: float) -> Tensor:
        """The same in plain ops, whose gradient adds into the image in a fixed order."""
        points = self._points(astype(matrices, float32))
        points = clip(points, -kernels.FARTHEST.value, kernels.FARTHEST.value)
        # The taps lie along two new leading axes: above or below, and left or right.
        tap = arange(1 + self.linear, device=x.device).reshape(-1, 1, 1, 1, 1)
        whole = floor(points.detach() if self.linear else points.detach() + 0.5)
        places = astype(whole, int32) + tap
        h = BORDERS[self.border](places[:, None, :, 1], x.shape[2])
        w = BORDERS[self.border](places[:, :, 0], x.shape[3])
        inside = (h >= 0) & (w >= 0)
        values = where(inside[..., None], astype(take_pixels(x, h, w, inside), float32), fill)
        if self.linear:
            shares = where(tap == 1, points - whole, 1.0 - (points - whole))[..., None]
            values = values * shares[:, None, :, 1] * shares[:, :, 0]
        return astype(values.sum((0, 1)), x.dtype).transpose(0, 3, 1, 2)


def _warp(
    op: str, x: Tensor, mat: Any, out_shape: Any, border_mode: str, fill: float, interp_mode: str
) -> Tensor:
    mat = tensor_argument(mat, x)
    check_images(op, x)
    if x.dtype == bool_:
        raise TypeError(f"{op}: cannot blend bools: convert with x.astype(dtype)")
    size = as_pair(op, "out_shape", out_shape, least=int(op != "remap"))
    shape = len(x), *{"warp_affine": (2, 3), "warp_perspective": (3, 3), "remap": (*size, 2)}[op]
    if 0 in x.shape[2:]:
        raise ValueError(f"{op}: the input {x.shape} has no pixel to sample")
    if mat.shape != shape:
        what = "map_xy" if op == "remap" else "mat"
        raise ValueError(f"{op}: {what} must have the shape {shape}, got {mat.shape}")
    warp = Warp(
        size,
        as_choice(op, "border_mode", border_mode, BORDERS),
        as_choice(op, "interp_mode", interp_mode, ("linear", "nearest")) == "linear",
    )
    if x.dtype in FLOATS and is_recorded(x, mat):
        return warp.composed(x, mat, float(fill))
    return apply(warp, x, mat, float(fill))


def warp_perspective(
    inp: Tensor,
    mat: Tensor,
    out_shape: Any,
    mat_idx: Tensor | None = None,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    interp_mode: str = "linear",
) -> Tensor:
    """Samples (N, C, H, W) through (N, 3, 3) matrices -> (N, C, *out_shape).

    A matrix maps an output pixel's (x, y, 1) to the input. With `mat_idx`, matrix i applies to
    image `mat_idx[i]`. `border_mode` is "replicate", "constant" (which is `border_val`), "reflect",
    "reflect_101" or "wrap", as in OpenCV, and `interp_mode` is "linear" or "nearest". An image of
    integers gives rounded integers.
    """
    inp = tensor_argument(inp, mat)
    if mat_idx is not None:
        mat_idx = tensor_argument(mat_idx, inp)
        check_integers("warp_perspective", "mat_idx", mat_idx)
        check_images("warp_perspective", inp)
        inp = take(inp, apply(RowNumbers(inp.shape[:1], "warp_perspective"), mat_idx))
    return _warp("warp_perspective", inp, mat, out_shape, border_mode, border_val, interp_mode)


def warp_affine(
    inp: Tensor,
    mat: Tensor,
    out_shape: Any,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    interp_mode: str = "linear",
) -> Tensor:
    """As `warp_perspective`, with (N, 2, 3) matrices: (N, C, H, W) -> (N, C, *out_shape)."""
    inp = tensor_argument(inp, mat)
    return _warp("warp_affine", inp, mat, out_shape, border_mode, border_val, interp_mode)


def remap(
    inp: Tensor,
    map_xy: Tensor,
    border_mode: str = "replicate",
    scalar: float = 0.0,
    interp_mode: str = "linear",
) -> Tensor:
    """Samples (N, C, H, W) at the points (x, y) of (N, H', W', 2) -> (N, C, H', W').

    `out[n, c, i, j] = inp[n, c, y, x]` for `x, y = map_xy[n, i, j]`, in pixels. The modes are those
    of `warp_perspective`, and `scalar` is the constant border. "nearest" takes halves to even.

    >>> F.remap(Tensor([[[[0.0, 10.0]]]]), Tensor([[[[0.25, 0.0], [5.0, 0.0]]]])).tolist()
    [[[[2.5, 10.0]]]]
    """
    inp, map_xy = tensor_argument(inp, map_xy), tensor_argument(map_xy, inp)
    if map_xy.ndim != 4:
        raise ValueError(f"remap: map_xy must have the shape (N, H, W, 2), got {map_xy.shape}")
    return _warp("remap", inp, map_xy, map_xy.shape[1:3], border_mode, scalar, interp_mode)
