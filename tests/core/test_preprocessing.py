import math
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import models, transforms

from athena.core.image_io import CroppedShape, Preprocessing, to_pixels

SIZES = [(61, 45), (40, 93), (50, 50), (20, 27), (75, 38)]
IMAGES = [Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)) for size in SIZES]


def assert_matches_pipeline(preprocessing, size, run_pipeline):
    stored = Preprocessing.model_validate_json(preprocessing.model_dump_json())
    shape = pickle.loads(pickle.dumps(CroppedShape.with_crop((3, *size), None, stored)))
    for image in IMAGES:
        assert np.array_equal(to_pixels(image, shape), np.asarray(run_pipeline(image)))


@pytest.mark.parametrize("size", [(32, 32), (24, 33)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_pixels_equal_those_of_timm(size, crop_mode, interpolation):
    options = {"crop_pct": 0.9, "crop_mode": crop_mode, "interpolation": interpolation, "mean": (0.2, 0.4, 0.6)}
    pipeline = pytest.importorskip("timm.data").create_transform((3, *size), normalize=False, **options)
    center_mode = "shortest" if size[0] == size[1] else "cover"
    preprocessing = Preprocessing(
        resize=[math.floor(side / 0.9) for side in size],
        mode=center_mode if crop_mode == "center" else crop_mode,
        interpolation=interpolation,
        fill=(51, 102, 153),
    )
    assert_matches_pipeline(preprocessing, size, pipeline)


def test_pixels_equal_those_of_torchvision():
    pipeline = models.ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=37, mean=[0], std=[1 / 255])
    assert_matches_pipeline(Preprocessing(resize=(37, 37)), (32, 32), lambda image: pipeline(image).round())


def test_pixels_equal_those_of_hugging_face():
    processor = pytest.importorskip("transformers").ConvNextImageProcessor(
        size={"shortest_edge": 32}, crop_pct=0.85, resample=3, do_rescale=False, do_normalize=False
    )
    preprocessing = Preprocessing(resize=(37, 37), interpolation="bicubic", crop_rounding="floor", backend="torch")
    assert_matches_pipeline(preprocessing, (32, 32), lambda image: processor(image)["pixel_values"][0])


def test_long_thin_image_is_cropped_before_it_is_enlarged():
    image = IMAGES[1].resize((400, 4))
    expected = np.asarray(transforms.CenterCrop(32)(transforms.Resize(36)(image))).transpose(2, 0, 1)
    actual = to_pixels(image, CroppedShape.with_crop((3, 32, 32), None, Preprocessing(resize=(36, 36))))
    assert np.abs(actual.astype(int) - expected).max() <= 1


def test_crop_fraction_alone_resamples_once():
    expected = ImageOps.fit(IMAGES[0], (32, 32), Image.Resampling.BICUBIC, bleed=0.125)
    assert np.array_equal(to_pixels(IMAGES[0], CroppedShape.with_crop((3, 32, 32), 0.75)).transpose(1, 2, 0), expected)


def test_image_of_the_input_size_is_unchanged():
    shape = CroppedShape.with_crop((3, 50, 50), None, Preprocessing(resize=(60, 60)))
    assert np.array_equal(to_pixels(IMAGES[2], shape).transpose(1, 2, 0), IMAGES[2])
