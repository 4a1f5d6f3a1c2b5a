"""Building transformations and sets from names, specs and files."""

import pytest
import torch

import athena
from athena import AthenaError, transforms
from tests.support import ROOT, generate_images


def get_specs(transform_set):
    return [transform.spec for transform in transforms.resolve_transform_set(transform_set)]


def test_builtin_sets_have_the_documented_members():
    assert len(set(transforms.names("athena72"))) == 72
    assert 12 <= len(transforms.names("default")) <= 16
    assert {"compress_jpeg_quality_30", "bit_depth", "filter_median"} <= set(transforms.names("default"))
    assert get_specs("small-grey") == get_specs("default")


@pytest.mark.parametrize("path", sorted((ROOT / "transforms").glob("*.toml")), ids=lambda path: path.name)
def test_shipped_set_loads_by_name_and_by_path_and_runs(path):
    assert get_specs(path.stem) == get_specs(path) == get_specs([path.stem, "clean"])[:-1]
    images = generate_images(1, 3, 32, 32)
    outputs = [transform.fit(images)(images) for transform in transforms.resolve_transform_set(path)]
    assert len(outputs) >= 7 and all(output.shape == images.shape for output in outputs)


@pytest.mark.parametrize(
    ("shape", "expected_name"),
    [
        ((1, 28, 28), "default"),
        ((3, 32, 32), "small-colour"),
        ((3, 95, 300), "small-colour"),
        ((3, 224, 224), "large-photos"),
        ((1, 96, 96), "large-photos"),
    ],
)
def test_default_set_depends_on_the_image_shape(shape, expected_name):
    assert transforms.get_default_set_name(shape) == expected_name


def test_compositions_draw_for_each_image():
    images = generate_images(1, 1, 6, 6).expand(200, -1, -1, -1)
    rotated = images[0].rot90(1, (1, 2))
    flipped = images[0].flip(2)
    steps = ["rotate90", "flip_horizontal"]
    assert transforms.get("chain", steps=steps)(images)[0].equal(rotated.flip(2))
    outcomes = {"random_choice": (rotated, flipped), "random_order": (rotated.flip(2), flipped.rot90(1, (1, 2)))}
    for kind, possible_outputs in outcomes.items():
        with athena.seeded(0):
            output = transforms.get(kind, steps=steps)(images)
        counts = [int((output == expected).flatten(1).all(1).sum()) for expected in possible_outputs]
        assert sum(counts) == 200 and min(counts) > 70


def test_fitted_statistics_come_from_the_training_images():
    training_images = generate_images(300, 3, 5, 5) * torch.tensor([1, 0.5, 0.2]).view(3, 1, 1)
    transform = transforms.get("augment_feature_std_norm")
    with pytest.raises(AthenaError, match="fit"):
        transform(training_images)
    spec = transform.fit(training_images).spec
    assert spec["mean"] == pytest.approx(training_images.mean((0, 2, 3)).tolist(), abs=1e-5)
    assert spec["deviation"] == pytest.approx(training_images.std((0, 2, 3)).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("filter_mdian", "Did you mean 'filter_median'"),
        ("small-color", "Did you mean 'small-colour'"),
        ({"name": "filter_gaussian", "sigm": 1}, "Did you mean 'sigma'"),
        ({"name": "compress_jpeg_quality_10", "quality": 0}, "quality=0"),
        ({"name": "rotate90", "revision": 99}, "revision 99"),
        ({"name": "chain"}, "steps"),
        (7, "not int"),
    ],
)
def test_invalid_spec_raises_with_the_cause(spec, message):
    with pytest.raises(AthenaError, match=message):
        transforms.resolve_transform(spec)
