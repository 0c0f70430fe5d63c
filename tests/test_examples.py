"""Every example runs with `--quick`, and checks its own result."""

import struct
import zlib

import pytest

from tests.devices import ROOT, run_python


def check_picture(folder):
    png = (folder / "grad_cam.png").read_bytes()
    width, height = struct.unpack(">II", png[16:24])
    pixels = zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    assert png.startswith(b"\x89PNG") and len(pixels) == height * (1 + 3 * width) > 0


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.stem)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = run_python(example, "--quick")
    assert run.returncode == 0 and run.stdout, run.stdout + run.stderr
    if example.stem == "grad_cam":
        check_picture(tmp_path)
