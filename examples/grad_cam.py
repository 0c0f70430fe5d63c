"""Grad-CAM by hooks: where in a picture a network looks for a class.

Each picture holds two of three shapes. The saved image has the pictures in its first row, and
below them the heat map for the one shape and for the other.
"""

import argparse
import struct
import zlib
from pathlib import Path

import numpy as np

import tilegrad
import tilegrad.functional as F
from tilegrad import Tensor, nn, optim
from tilegrad.autodiff import GradManager

SIDE, BATCH = 24, 32
ROW, COLUMN = np.abs(np.mgrid[-3:4, -3:4])
SHAPES = [np.maximum(ROW, COLUMN) == 3, np.minimum(ROW, COLUMN) == 0, ROW == COLUMN]  # □ + ×


def draw(rng):
    """Pictures with a shape in each half, the shapes' classes, and their centres."""
    pictures = rng.uniform(0, 0.2, (BATCH, 1, SIDE, SIDE))
    classes = np.array([rng.permutation(len(SHAPES))[:2] for _ in range(BATCH)])
    centres = np.stack(
        [rng.integers(3, 21, (BATCH, 2)), rng.integers((3, 15), (9, 21), (BATCH, 2))], -1
    )
    for picture, pair, places in zip(pictures, classes, centres, strict=True):
        for shape, (y, x) in zip(pair, places, strict=True):
            picture[0, y - 3 : y + 4, x - 3 : x + 4][SHAPES[shape]] = 1
    return pictures, classes, centres


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
        )
        self.head = nn.Linear(16, len(SHAPES))

    def forward(self, x):
        return self.head(self.features(x).max((2, 3)))


def grad_cam(net, layer, pictures, classes):
    """The layer's channels, each weighted by the mean gradient of the class's score."""
    seen = {}
    with (
        layer.register_forward_hook(lambda _, inputs, out: seen.update(maps=out)),
        layer.register_backward_hook(lambda _, dinputs, douts: seen.update(grads=douts[0])),
        GradManager().attach(pictures) as gm,
    ):
        gm.backward(net(pictures)[np.arange(len(classes)), classes])
    heat = F.relu((seen["grads"].mean((2, 3), keepdims=True) * seen["maps"]).sum(1))
    return (heat / (heat.max((1, 2), keepdims=True) + 1e-9)).numpy()


def enlarged(images, factor):
    return images.repeat(factor, 1).repeat(factor, 2)


def save_png(path, rgb):
    """Saves (height, width, 3) values from 0 to 1."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.tobytes() for row in (rgb.clip(0, 1) * 255).astype(np.uint8))
    header = struct.pack(">IIBBBBB", rgb.shape[1], rgb.shape[0], 8, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def save_sheet(path, pictures, heats):
    grey = pictures[:8, 0, :, :, None] * np.ones(3)
    rows = [grey, *(0.5 * grey + heat[:8, :, :, None] ** 2 * (1, 0.35, 0) for heat in heats)]
    frame = [(0, 0), (2, 2), (2, 2), (0, 0)]
    framed = [np.pad(enlarged(row, 4), frame, constant_values=1) for row in rows]
    save_png(path, np.vstack([np.hstack(row) for row in framed]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for fewer steps")
    parser.add_argument("--out", type=Path, default=Path("grad_cam.png"), help="the image to write")
    args = parser.parse_args()
    tilegrad.random.seed(0)
    rng = np.random.default_rng(0)

    net = Net()
    gm, optimizer = GradManager().attach(net.parameters()), optim.Adam(net.parameters(), 0.01)
    for _ in range(100 if args.quick else 600):
        pictures, classes, _ = draw(rng)
        present = Tensor(np.eye(len(SHAPES))[classes].sum(1))
        with gm:
            loss = F.square_loss(F.sigmoid(net(Tensor(pictures))), present)
            gm.backward(loss)
        optimizer.step().clear_grad()
    print(f"loss {loss:.4f}")

    pictures, classes, centres = draw(rng)
    heats = [enlarged(grad_cam(net, net.features, Tensor(pictures), c), 2) for c in classes.T]
    save_sheet(args.out, pictures, heats)
    peaks = np.stack(
        np.unravel_index(np.reshape(heats, (2, BATCH, -1)).argmax(2).T, (SIDE, SIDE)), -1
    )
    share = (np.abs(peaks - centres).max(2) <= 5).mean()
    print(f"{share:.0%} of the maps peak on their own shape; wrote {args.out}")
    assert share > 0.8, "the maps do not show the shapes"


if __name__ == "__main__":
    main()
