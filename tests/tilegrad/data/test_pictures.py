"""Folders of pictures, and the transforms that resize and tint them."""

import colorsys
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tilegrad.cli.train.settings import Settings
from tilegrad.cli.train.sources import read_data
from tilegrad.data import DataLoader, pictures
from tilegrad.data import transform as T
from tilegrad.data.dataset import ImageFolder

from ..commands import command, write_pictures  # noqa: F401
from .samples import images

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
COLOR = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def seeded_numpy():
    np.random.seed(0)


@pytest.fixture
def folder(tmp_path):
    arrays = images()
    for part in ("train", "test"):
        write_pictures(tmp_path / "pets" / part, arrays[f"x_{part}"], arrays[f"y_{part}"])
    return tmp_path / "pets"


def read(path, **options):
    return read_data(Settings("mlp", str(path), 1, 8, 0.1, 0, None, **options))


def test_every_mode_and_rotation_gives_the_same_picture(tmp_path):
    image, exif = Image.fromarray(GREY), Image.Exif()
    exif[0x0112] = 6
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        image.convert(mode).save(tmp_path / f"{mode}.PNG")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    image.rotate(90, expand=True).save(tmp_path / "turned.JPG", exif=exif, quality=100)
    paths = [*pictures.walk(tmp_path)]
    assert pictures.usual_shape(paths[-2:]) == (1, 6, 8)
    assert pictures.usual_shape(paths) == (3, 6, 8)
    for path in paths:
        assert_allclose(pictures.read_picture(path), np.dstack([GREY] * 3), atol=1, err_msg=path)


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert (pictures.read_picture(str(tmp_path / "clear.png")) == 255).all()


def test_a_folder_reads_the_same_among_other_files(folder):
    clean = read(folder)
    assert (clean.train.x.shape, clean.test.x.shape) == ((60, 1, 8, 8), (20, 1, 8, 8))
    assert_array_equal(clean.train.x[:20, 0], images()["x_train"][::3])
    for name in ("dark/._0.png", "dark/notes.txt", ".thumbs/0.png", "__MACOSX/0.png", "docs/a.md"):
        (folder / "train" / name).parent.mkdir(exist_ok=True)
        (folder / "train" / name).write_text("no picture")
    (folder / "train/dark/loop").symlink_to(folder / "train/dark")
    (folder / "test/dark").rename(folder / "test/Dark ")
    (folder / "test").rename(folder / "Val")
    other = read(folder.parent)  # as an archive unpacks
    assert other.fingerprint() == clean.fingerprint()
    assert other.notes == ["passed over: train/dark/notes.txt, train/docs"]


def test_a_share_is_held_out_unless_there_is_a_test_folder(folder):
    Image.fromarray(COLOR).resize((300, 200)).save(folder / "train/dark/big.webp")
    data = read(folder / "train", image_size=(5, 7))
    assert np.bincount(data.test.y).tolist()[1:] == [4, 4]
    assert (data.test.x.shape[2:], len(data.train.y) + len(data.test.y)) == ((5, 7), 61)
    assert read(folder / "train", test=str(folder / "test")).test.x.shape == (20, 3, 8, 8)


def test_many_pictures_are_kept_on_disk(folder, monkeypatch):
    expected = read(folder).fingerprint()
    monkeypatch.setattr(pictures, "memory", lambda: 0)
    assert isinstance((data := read(folder)).train.x, np.memmap)
    assert data.fingerprint() == expected


def test_faults_are_named(folder, command):  # noqa: F811
    train, path = ("train", "--data", folder), folder / "train/grey/00001.png"
    for damaged in (path.read_bytes()[:60], b"<html>"):
        path.write_bytes(damaged)
        command.refuses(f"{path}: it is damaged", *train)
    path.unlink()
    (folder / "test/grey").rename(folder / "test/blue")
    command.refuses("the label blue, which the training set never has", *train)
    command.refuses(
        "subfolders with pictures: it has 00000.png", "train", "--data", path.parents[1] / "dark"
    )
    for name in ("grey", "light"):
        shutil.rmtree(folder / "train" / name)
    command.refuses("only the label dark", *train)
    write_pictures(flat := folder.parent / "flat", [GREY, GREY], [0, 1], ["train", "test"])
    command.refuses("need a subfolder for each class", "train", "--data", flat)


def test_image_folder_is_megengines(tmp_path):
    write_pictures(tmp_path, [COLOR, GREY], [1, 0], ["cat", "dog"])
    (tmp_path / "cat/.hidden.png").touch()
    dataset = ImageFolder(tmp_path)
    assert (len(dataset), dataset.class_dict, dataset[1][1]) == (2, {"cat": 0, "dog": 1}, 1)
    assert_array_equal(dataset[1][0], COLOR[..., ::-1])
    named = ImageFolder(tmp_path, lambda path: "dog" in path[-14:], class_name=True)
    assert [label for _, label in named.samples] == ["dog"]
    change = T.Compose([T.RandomResizedCrop(4), T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.ToMode()])
    ((x, y),) = DataLoader(dataset, transform=change, batch_size=2)
    assert (x.shape, x.dtype, y.tolist()) == ((2, 3, 4, 4), np.uint8, [0, 1])


def test_resize_moves_masks_and_boxes_with_the_image():
    resize = T.Resize((12, 24), 0, order=("image", "mask", "boxes"))
    image, mask, boxes = resize.apply((COLOR, GREY.astype(np.int64), np.array([[1, 2, 3, 4]])))
    assert_array_equal(image, COLOR.repeat(2, 0).repeat(3, 1))
    assert_array_equal(mask, GREY.repeat(2, 0).repeat(3, 1))
    assert boxes.tolist() == [[3, 4, 9, 8]]
    means = np.float32(GREY).reshape(3, 2, 4, 2).mean((1, 3))
    assert_allclose(T.Resize(3, "area").apply(np.float32(GREY)), means, strict=True)


def test_a_random_crop_has_the_area_and_the_shape_that_were_asked_for():
    places = np.float32(np.dstack(np.mgrid[:100, :100]))
    crop = T.RandomResizedCrop(100, (0.18, 0.18), (2, 2), "nearest", order=("image", "coords"))
    corners = set()
    for _ in range(5):
        image, ((x, y),) = crop.apply((places, np.zeros((1, 2))))
        assert (image[-1, -1] - image[0, 0]).tolist() == [29, 59]
        assert_allclose([y * 0.3, x * 0.6], -image[0, 0], 1e-5)
        corners.add((x, y))
    assert len(corners) == 5
    assert T.RandomResizedCrop((3, 5), (0.9, 1)).apply(np.ones((1, 90))).shape == (3, 5)


def test_color_jitter():
    def jittered(**fixed):
        return T.ColorJitter(**{k: (x, x) for k, x in fixed.items()}).apply(COLOR)

    luma = COLOR @ [0.114, 0.587, 0.299]
    assert_array_equal(jittered(), COLOR)
    assert_array_equal(jittered(brightness=2), np.minimum(2 * COLOR.astype(int), 255))
    assert_allclose(jittered(contrast=0), luma.mean(), atol=0.51)
    assert_allclose(jittered(saturation=0), np.dstack([luma] * 3), atol=0.51)
    hsv = [colorsys.rgb_to_hsv(*pixel[::-1]) for pixel in COLOR.reshape(-1, 3).tolist()]
    turned = [colorsys.hsv_to_rgb((h + 0.2) % 1, s, v)[::-1] for h, s, v in hsv]
    assert_allclose(jittered(hue=0.2).reshape(-1, 3), turned, atol=0.51)
    factors = [T.ColorJitter(0.5).apply(np.ones((1, 1))).item() for _ in range(200)]
    assert 0.5 <= min(factors) < 0.55 < 1.45 < max(factors) <= 1.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Resize(0),
        lambda: T.Resize(4, 9),
        lambda: T.RandomResizedCrop(4, (1, 0.5)),
        lambda: T.ColorJitter(-1),
        lambda: T.ColorJitter(hue=0.6),
    ],
)
def test_a_bad_argument_is_named(make):
    with pytest.raises(ValueError, match=r"(Resize|RandomResizedCrop|ColorJitter): \w+ must be"):
        make()
