import numpy as np
import pytest
import torch
from PIL import Image

from athena import AthenaError
from athena.core.inputs import as_images, as_labels
from tests.support import generate_images

BYTES = (generate_images(5, 3, 9, 7) * 255).byte()
FLOATS = BYTES / 255


@pytest.mark.parametrize(
    "values",
    [
        BYTES,
        FLOATS.double(),
        FLOATS.numpy(),
        BYTES.permute(0, 2, 3, 1),
        BYTES.permute(0, 2, 3, 1).numpy()[..., ::-1].copy()[..., ::-1],
        list(FLOATS),
        [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in BYTES],
    ],
)
@pytest.mark.parametrize("shape", [None, (3, 9, 7)])
def test_every_input_form_gives_the_same_float32_batch(values, shape):
    assert as_images(values, shape=shape).equal(FLOATS)


def test_missing_axes_are_resolved_by_shape_and_image_count():
    assert as_images(FLOATS[0]).equal(FLOATS[:1])
    assert as_images(FLOATS[0].permute(1, 2, 0)).equal(FLOATS[:1])
    assert as_images(FLOATS[0, 0]).equal(FLOATS[:1, :1])
    assert as_images(FLOATS[:, 0]).equal(FLOATS[:, :1])
    assert as_images(FLOATS[:3, 0], image_count=3).equal(FLOATS[:3, :1])
    assert as_images(FLOATS[:3, 0], shape=(1, 9, 7)).equal(FLOATS[:3, :1])


@pytest.mark.parametrize(
    ("images", "remedy"),
    [
        (FLOATS * 255, "Divide them by 255"),
        (BYTES.long(), "Divide them by 255"),
        (FLOATS * 4 - 2.1, "normalize inside the network"),
        (FLOATS * torch.nan, "NaN"),
        (FLOATS.flatten(), r"\[N,C,H,W\]"),
        ("cat.png", "must be numbers"),
        ([FLOATS[0], FLOATS[0, :, :3]], "differ in size"),
    ],
)
def test_invalid_images_raise_an_error_with_the_remedy(images, remedy):
    with pytest.raises(AthenaError, match=remedy):
        as_images(images)


def test_round_off_is_accepted():
    assert as_images(torch.full((1, 1, 2, 2), -3e-8)).equal(torch.zeros(1, 1, 2, 2))


@pytest.mark.parametrize(
    "values", [[2, 0, 1], np.array([[2], [0], [1]]), torch.eye(3)[[2, 0, 1]], np.float64([2, 0, 1])]
)
def test_every_label_form_gives_class_indices(values):
    assert as_labels(values).equal(torch.tensor([2, 0, 1]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 3], "out of range"),
        ([-1, 0], "out of range"),
        ([0.5, 1], "whole"),
        ([[0.5, 0.5]], "one-hot"),
        ([1], "2 images"),
    ],
)
def test_invalid_labels_raise_an_error(labels, message):
    with pytest.raises(AthenaError, match=message):
        as_labels(labels, image_count=2, class_count=3)
