"""Transforms."""

import numpy as np
import pytest

from tilegrad.data import transform as T

IMAGE = np.arange(1, 61, dtype=np.uint8).reshape(4, 5, 3)


@pytest.fixture(autouse=True)
def seeded_numpy():
    np.random.seed(0)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.Pad(1, 9), np.pad(IMAGE, [(1, 1), (1, 1), (0, 0)], constant_values=9)),
        (T.Pad((1, 2)), np.pad(IMAGE, [(0, 1), (0, 2), (0, 0)])),
        (T.Pad((1, 2, 3, 4)), np.pad(IMAGE, [(1, 2), (3, 4), (0, 0)])),
        (T.Pad((1, 0), (7, 8, 9)), np.vstack([IMAGE, np.uint8([[[7, 8, 9]] * 5])])),
        (T.CenterCrop((2, 3)), IMAGE[1:3, 1:4]),
        (T.RandomCrop((6, 5)), np.pad(IMAGE, [(0, 2), (0, 0), (0, 0)])),
        (T.RandomHorizontalFlip(1), IMAGE[:, ::-1]),
        (T.RandomVerticalFlip(1), IMAGE[::-1]),
        (T.RandomVerticalFlip(0), IMAGE),
        (T.Normalize([10, 20, 30], 4), np.float32((IMAGE - np.array([10, 20, 30])) / 4)),
        (T.ToMode(), IMAGE.transpose(2, 0, 1)),
        (T.Compose([T.ToMode("CHW"), T.ToMode("HWC")]), IMAGE),
    ],
)
def test_the_image_changes_and_the_label_does_not(transform, expected):
    image, label = transform.apply((IMAGE, 7))
    assert label == 7
    for result in (image, transform.apply(IMAGE)):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_a_random_crop_reaches_every_place():
    padded, crop = np.pad(IMAGE[..., 0], 3), T.RandomCrop((2, 3), 3)
    windows = {padded[i : i + 2, j : j + 3].tobytes() for i in range(9) for j in range(9)}
    assert {crop.apply(IMAGE[..., 0]).tobytes() for _ in range(2000)} == windows


def test_masks_boxes_and_points_move_with_the_image():
    image = np.zeros((8, 10), np.uint8)
    image[3:5, 4:7] = 1
    moves = [T.RandomHorizontalFlip(), T.Compose([T.RandomVerticalFlip(), T.RandomCrop(9, 1)])]
    transform = T.Compose(moves, order=["boxes", "image", "mask", "coords", "category"])
    for _ in range(20):
        sample = np.int32([[4, 3, 7, 5]]), image, image * 2, np.float32([[5.5, 4]]), 3
        boxes, moved, mask, coords, category = transform.apply(sample)
        rows, columns = np.nonzero(moved)
        assert boxes.tolist() == [[columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]]
        assert coords.tolist() == [[columns.mean() + 0.5, rows.mean() + 0.5]]
        np.testing.assert_equal((mask, category), (moved * 2, 3))
    assert moves[0].order == ("image",)


def test_compose_shuffles_only_its_groups():
    steps = [lambda text, letter=letter: text + letter for letter in "abc"]
    assert set(T.Compose(steps, shuffle_indices=[(1, 3)]).apply_batch([""] * 40)) == {"abc", "cba"}


def test_compose_hands_over_whole_batches():
    class Reverse(T.Transform):
        def apply_batch(self, inputs):
            return inputs[::-1]

    assert T.Compose([Reverse(), abs], batch_compose=True).apply_batch([-1, -2]) == (2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: T.CenterCrop(5).apply(IMAGE), r"cannot cut \(5, 5\) from \(4, 5\)"),
        (lambda: T.CenterCrop((1, 2, 3)), "one size or two"),
        (lambda: T.Pad(-1), "size must be an integer of at least 0"),
        (lambda: T.Pad((1, 2, 3)), "1, 2 or 4 sizes"),
        (lambda: T.Pad(1).apply(np.ones(4)), r"got the shape \(4,\)"),
        (lambda: T.Pad(order=["picture"]), 'order must list "image"'),
        (lambda: T.RandomVerticalFlip(2), "prob must be from 0 to 1"),
        (lambda: T.Normalize(std=0), "std must be above 0"),
        (lambda: T.Compose([T.ToMode(), T.Normalize([1, 2, 3])]).apply(IMAGE), "put ToMode after"),
        (lambda: T.ToMode("NCHW"), "the mode must be"),
        (lambda: T.Compose([T.ToMode]), "needs a Transform or a function"),
        (lambda: T.Compose([abs], shuffle_indices=[(0, 1)]), "numbers from 1 to 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
