import torch

import athena
from athena.zoo.augmentation import apply_cutout, flip_randomly, shift_randomly
from tests.support import generate_images


def test_shifts_cover_every_offset_up_to_a_sixteenth_of_each_side():
    images = torch.zeros(400, 2, 16, 32)
    images[:, 1, 8, 16] = 1
    with athena.seeded(0):
        positions = shift_randomly(images).nonzero()
    assert positions[:, 0].tolist() == list(range(400))
    expected = {(1, row, column) for row in range(7, 10) for column in range(14, 19)}
    assert set(map(tuple, positions[:, 1:].tolist())) == expected


def test_about_half_of_the_images_are_mirrored():
    images = generate_images(200, 1, 2, 3)
    with athena.seeded(0):
        result = flip_randomly(images)
    is_flipped = (result == images.flip(3)).flatten(1).all(1)
    assert 70 < is_flipped.sum() < 130 and result[~is_flipped].equal(images[~is_flipped])


def test_cutout_covers_one_rectangle_of_at_most_the_given_size():
    with athena.seeded(0):
        is_covered = apply_cutout(torch.ones(100, 1, 20, 40), 0.25)[:, 0] == 0.5
    heights = is_covered.any(2).sum(1)
    widths = is_covered.any(1).sum(1)
    assert is_covered.sum((1, 2)).equal(heights * widths)
    assert (heights.min() > 0, heights.max(), widths.max()) == (True, 5, 10)
