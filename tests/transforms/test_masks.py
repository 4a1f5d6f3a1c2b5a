"""The masks that certificates rely on."""

import pytest
import torch

from athena import AthenaError, transforms
from tests.support import generate_images

RECTANGLES = {"name": "mask_rectangles", "rectangles": [[1, 2, 3, 2], [4, 5, 9, 9]]}
PARTITION = {"name": "pixel_partition", "index": 1, "count": 3}


def find_influential_pixels(transform, height, width):
    """Change each pixel in turn, and return a bool [H,W] tensor of those that changed the output."""
    image = 0.5 * generate_images(1, 3, height, width)
    changed_images = image + 0.5 * torch.eye(height * width).view(-1, 1, height, width)
    return (transform(changed_images) != transform(image)).flatten(1).any(1).view(height, width)


def test_rectangles_are_filled_per_channel_and_clipped_to_the_image():
    images = generate_images(2, 3, 6, 7)
    fill = [0.1, 0.2, 0.3]
    expected = images.clone()
    expected[..., 1:4, 2:4] = expected[..., 4:, 5:] = torch.tensor(fill).view(3, 1, 1)
    assert transforms.resolve_transform(RECTANGLES | {"fill": fill})(images).equal(expected)


@pytest.mark.parametrize("spec", [RECTANGLES, PARTITION, {"name": "chain", "steps": [RECTANGLES, PARTITION]}])
def test_dependency_mask_of_masks_is_exact(spec):
    transform = transforms.resolve_transform(spec)
    assert transform.compute_dependency_mask(6, 7).equal(find_influential_pixels(transform, 6, 7))


@pytest.mark.parametrize("kind", ["chain", "random_choice"])
@pytest.mark.parametrize("steps", [["flip_horizontal", RECTANGLES], [PARTITION, "filter_gaussian", RECTANGLES]])
def test_dependency_mask_of_composition_includes_every_influential_pixel(kind, steps):
    transform = transforms.get(kind, steps=steps)
    assert transform.compute_dependency_mask(6, 7)[find_influential_pixels(transform, 6, 7)].all()


@pytest.mark.parametrize(("height", "width", "count"), [(28, 28, 14), (9, 13, 5), (2, 2, 6), (5, 5, 1)])
def test_partitions_are_disjoint_balanced_and_cover_the_image(height, width, count):
    partitions = [transforms.get("pixel_partition", index=index, count=count) for index in range(count)]
    masks = torch.stack([partition.compute_dependency_mask(height, width) for partition in partitions])
    assert (masks.sum(0) == 1).all()
    assert masks.sum((1, 2)).max() - masks.sum((1, 2)).min() <= 1


def test_partition_assignment_is_stable_because_saved_weights_depend_on_it():
    mask = transforms.resolve_transform(PARTITION).compute_dependency_mask(3, 4)
    assert mask.int().tolist() == [[0, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]]


@pytest.mark.parametrize(("override", "message"), [({"index": 3}, "index=3"), ({"fill": [0.1, 0.2]}, "3 channels")])
def test_inconsistent_mask_parameters_raise(override, message):
    with pytest.raises(AthenaError, match=message):
        transforms.resolve_transform(PARTITION | override)(generate_images(1, 3, 4, 4))
