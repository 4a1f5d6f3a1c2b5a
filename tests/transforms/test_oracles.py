"""Each transformation against the library call that it replaces, on real images. Errors are in levels of 1/255."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data, restoration
from sklearn.cluster import KMeans

import athena
from athena import transforms
from athena.data.image_directories import read_images
from tests.oracles import FEATURE_STATISTICS, ORACLES, apply_oracle, to_arrays, to_lab
from tests.support import get_test_data_path, load_fashion_mnist

NOISE_NAMES = [name for name in ORACLES if name.startswith("noise")]
# (maximum error, mean error) by name prefix.
TOLERANCES = {"compress": (0, 0), "cartoon": (1.01, 0.02), "denoise_tv": (0.5, 0.02), "denoise_nl": (1, 0.02)}
DEFAULT_TOLERANCE = (0.05, 0.005)


def crop_two_images(photo, height, width):
    pixels = torch.from_numpy(np.atleast_3d(photo)).permute(2, 0, 1)[:, ::3, ::3]
    return torch.stack([pixels[:, top : top + height, 40 : 40 + width] for top in (10, 50)]) / 255


@pytest.fixture(scope="module", params=["fashion", "photos", "odd grayscale", "odd color"])
def images(request):
    if request.param == "fashion":
        return load_fashion_mnist()[:6].images
    if request.param == "photos":
        return read_images(sorted(get_test_data_path("imagenet-sample").glob("*.jpg"))[:4], (3, 32, 32)) / 255
    if request.param == "odd grayscale":
        return crop_two_images(data.camera(), 45, 37)
    return crop_two_images(data.astronaut(), 19, 26)


def compute_errors(transform, oracle, images):
    expected = apply_oracle(oracle, images)
    is_defined = ~expected.isnan()  # scikit-image's non-local means returns NaN at a few pixels
    assert is_defined.float().mean() > 0.95
    return (transform(images) - expected)[is_defined].abs() * 255


@pytest.mark.parametrize("name", [name for name in ORACLES if not name.startswith(("noise", "quant"))])
def test_output_matches_oracle(name, images):
    statistics = {key: [value] * images.shape[1] for key, value in FEATURE_STATISTICS.items() if "feature" in name}
    is_oracle_slow = name in ("cartoon_gaussian_type1", "cartoon_gaussian_type2")
    errors = compute_errors(transforms.get(name, **statistics), ORACLES[name], images[:1] if is_oracle_slow else images)
    max_error, mean_error = next((TOLERANCES[key] for key in TOLERANCES if name.startswith(key)), DEFAULT_TOLERANCE)
    assert errors.max() <= max_error and errors.mean() <= mean_error


@pytest.mark.parametrize(
    "name",
    [
        *("shift_top_left", "shift_bottom_right", "shift_down", "shift_left", "affine_both_stretch", "rotate90"),
        *("filter_gaussian", "filter_sobel", "cartoon_gaussian_type3", "compress_webp"),
    ],
)
def test_algorithm_for_large_images_matches_oracle(name):
    images = torch.from_numpy(data.camera()[None, None, :290, :290]) / 255
    assert compute_errors(transforms.get(name), ORACLES[name], images).max() < 0.05


def test_wide_bilateral_filter_on_a_downsampled_copy_stays_close_to_opencv():
    name = "cartoon_gaussian_type1"
    errors = compute_errors(transforms.get(name), ORACLES[name], crop_two_images(data.astronaut(), 96, 96)[:1])
    assert errors.max() <= 4 and errors.mean() <= 1


def test_bayes_shrink_matches_oracle(images):
    oracle = partial(restoration.denoise_wavelet, channel_axis=-1)
    assert compute_errors(transforms.get("denoise_wavelet", method="BayesShrink"), oracle, images).max() < 0.05


@pytest.mark.parametrize("size", [2, 4, 5])
def test_rank_filters_of_other_sizes_match_scipy(size, images):
    for name, oracle in (("filter_maximum", ndimage.maximum_filter), ("filter_median", ndimage.median_filter)):
        assert compute_errors(transforms.get(name, size=size), partial(oracle, size=(size, size, 1)), images).max() == 0


@pytest.mark.parametrize("cluster_count", [4, 8])
def test_quantization_error_is_close_to_best_of_ten_k_means_runs(cluster_count, images):
    outputs = transforms.get(f"quant_{cluster_count}_clusters")(images)
    error_ratios = []
    for image, output in zip(to_arrays(images), to_arrays(outputs), strict=True):
        assert len(np.unique(output.reshape(-1, output.shape[2]), axis=0)) <= cluster_count
        best_error = KMeans(cluster_count, n_init=10, random_state=0).fit(to_lab(image).reshape(-1, 3)).inertia_
        error_ratios.append(np.square(to_lab(image) - to_lab(output)).sum() / best_error)
    assert np.mean(error_ratios) < 1.15


@pytest.mark.parametrize("name", NOISE_NAMES)
def test_noise_mean_and_deviation_match_oracle(name, images):
    repeated = images.repeat(100, 1, 1, 1)
    with athena.seeded(0):
        noise = transforms.get(name)(repeated) - repeated
    expected_noise = apply_oracle(ORACLES[name], repeated) - repeated
    for mask in (repeated < repeated.mean(), repeated >= repeated.mean()):
        assert float(noise[mask].mean()) == pytest.approx(float(expected_noise[mask].mean()), abs=0.004)
        assert float(noise[mask].std()) == pytest.approx(float(expected_noise[mask].std()), rel=0.05)


def test_bit_depth_rounds_to_the_nearest_level():
    ramp = torch.tensor([0, 0.1, 0.2, 0.6, 0.9]).view(1, 1, 1, 5)
    assert (transforms.get("bit_depth", bits=2)(ramp) * 3).flatten().tolist() == [0, 0, 1, 2, 3]


def test_random_resize_draws_scales_from_the_given_range():
    with athena.seeded(0):
        scales = transforms.get("random_resize_pad", smallest=0.5)(torch.ones(300, 1, 40, 40)).mean((1, 2, 3)).sqrt()
    assert scales.min() > 0.48 and float(scales.mean()) == pytest.approx(0.75, abs=0.03)
