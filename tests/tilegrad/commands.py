"""Runs the command line in this process, and writes files for it."""

import csv
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from tilegrad import get_default_device
from tilegrad.cli import main

from ..devices import default_device


class Command:
    def __init__(self, capture):
        self._capture = capture

    def status(self, *words):
        with default_device(get_default_device()):
            status = main([*map(str, words)])
        self.out, self.err = self._capture.readouterr()
        return status

    def __call__(self, *words):
        assert self.status(*words) == 0, self.err
        return self.out

    def train(self, *words):
        return json.loads(self("train", "--json", *words).splitlines()[-1])

    def predict(self, *words):
        return list(csv.DictReader(io.StringIO(self("predict", *words))))

    def refuses(self, message, *words):
        assert self.status(*words) == 1
        assert re.search(f"^tilegrad: error: .*{message}.*\n\\Z", self.err, re.M), self.err


@pytest.fixture
def command(capsys):
    return Command(capsys)


def houses(count=400, seed=0):
    """The header and the rows of a table with an identifier, text and gaps."""
    rng = np.random.default_rng(seed)
    area, rooms = rng.normal(90, 20, count).round(2), rng.integers(1, 6, count)
    city, garden = rng.integers(0, 3, count), rng.random(count) < 0.4
    price = 3000 * area + 9000 * rooms + 60_000 * city + 30_000 * garden
    price = (price + rng.normal(0, 15_000, count)).round()
    columns = {
        "id": 1 + np.arange(count),
        "area": np.where(rng.random(count) < 0.05, "", area.astype(str)),
        "rooms": rooms,
        "city": np.where(
            rng.random(count) < 0.05, "", np.array(["Köln", "New York", "Oslo"])[city]
        ),
        "garden": np.where(garden, "yes", "no"),
        "price": price.astype(int),
        "band": np.array(["cheap", "=fair", "steep"])[np.digitize(price, [330_000, 410_000])],
    }
    return [
        [*columns],
        *map(list, zip(*(x.astype(str).tolist() for x in columns.values()), strict=True)),
    ]


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_pictures(folder, images, labels, names=("dark", "grey", "light")):
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{i:05}.png")
    return folder
