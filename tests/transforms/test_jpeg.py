"""The tensor implementation of JPEG against Pillow's libjpeg."""

from functools import partial

import pytest
import torch
from skimage import data

from athena import transforms
from athena.transforms.ops.jpeg import simulate_jpeg
from tests.oracles import apply_oracle, encode_and_decode
from tests.support import DEVICES, generate_images

PHOTO = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255


@pytest.fixture
def enable_tf32():
    previous_precision = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = previous_precision


def encode_with_pillow(images, quality):
    return apply_oracle(partial(encode_and_decode, name="JPEG", quality=quality), images)


def build_test_images(channel_count, height, width):
    """Return a photo, uniform noise, and binary noise, whose coefficients and overshoots are the largest."""
    noise = generate_images(4, channel_count, height, width, seed=height * width)
    return torch.cat([PHOTO[:, :channel_count, 90 : 90 + height, 170 : 170 + width], noise[:2], noise[2:].round()])


def assert_bit_exact(images, quality, device):
    levels = simulate_jpeg((images * 255).round().to(device), quality)
    assert levels.cpu().equal((encode_with_pillow(images, quality) * 255).round())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_jpeg_is_bit_exact_at_every_size_modulo_the_block_size(channel_count, device):
    for side in range(1, 35):
        assert_bit_exact(build_test_images(channel_count, side, 35 - side), 50, device)
        assert_bit_exact(build_test_images(channel_count, side, side), 90, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_jpeg_is_bit_exact_at_every_quality(channel_count, device):
    images = build_test_images(channel_count, 19, 26)
    for quality in range(1, 101):
        assert_bit_exact(images, quality, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_jpeg_transform_matches_pillow_on_photos_even_if_the_caller_enables_tf32(channel_count, device, enable_tf32):
    images = build_test_images(channel_count, 131, 224)
    output = transforms.get("compress_jpeg_quality_30")(images.to(device))
    assert torch.allclose(output.cpu(), encode_with_pillow(images, 30), atol=1e-6, rtol=0)
