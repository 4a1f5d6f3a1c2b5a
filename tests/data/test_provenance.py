import base64

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from sklearn.linear_model import RidgeCV

import athena
from athena import AthenaError, Data
from athena.data.duplicates import group_duplicate_images
from athena.data.provenance import DataProvenance, extend_provenance
from tests.data.support import reencode_images
from tests.support import generate_images, load_fashion_mnist

DIGITS = athena.load_data("digits")[:600]
OTHER_DIGITS = athena.load_data("digits")[600:900]
VALIDATION_INDICES = torch.arange(0, 600, 10)
IS_TRAINING_IMAGE = torch.arange(600) % 10 != 0
PROVENANCE = DataProvenance.from_split(DIGITS, VALIDATION_INDICES)


def build_unlabeled(images):
    return Data(images, torch.zeros(len(images)))


@pytest.mark.parametrize(
    "indices", [torch.arange(600), torch.arange(600).flip(0), torch.arange(1, 600), torch.tensor([7]), torch.arange(0)]
)
def test_training_images_are_recognized_in_any_subset_and_order(indices):
    assert PROVENANCE.find_fitted_images(DIGITS[indices]).equal(IS_TRAINING_IMAGE[indices])


def test_training_images_are_recognized_relabeled_as_floats_inside_a_larger_dataset():
    larger = build_unlabeled(OTHER_DIGITS.concatenate(DIGITS[1:4]).images)
    assert PROVENANCE.find_fitted_images(larger).nonzero().flatten().tolist() == [300, 301, 302]


@pytest.mark.parametrize("encoding", [{"quality": 95}, {"quality": 75}, {"scale": 2}, {"scale": 4, "quality": 75}])
def test_reencoded_digits_are_recognized(encoding):
    is_fitted = PROVENANCE.find_fitted_images(reencode_images(DIGITS, **encoding))
    assert is_fitted[IS_TRAINING_IMAGE].float().mean() >= 0.98
    assert is_fitted[~IS_TRAINING_IMAGE].float().mean() <= 0.05


def test_reencoded_fashion_images_are_recognized_and_similar_ones_are_not():
    data = load_fashion_mnist()
    provenance = extend_provenance(None, data[:8000], "training")
    assert provenance.find_fitted_images(data[8000:]).sum() <= 4
    assert provenance.find_fitted_images(reencode_images(data[:200], scale=0.75, quality=90)).sum() >= 196


def test_frames_of_a_fixed_camera_are_told_apart():
    frames = 0.9 * generate_images(1, 3, 16, 16) + 0.02 * generate_images(300, 3, 16, 16, seed=1)
    provenance = extend_provenance(None, build_unlabeled(frames[:200]), "training")
    assert provenance.find_fitted_images(build_unlabeled(frames)).tolist() == [True] * 200 + [False] * 100


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 40), (3, 9, 7)])
def test_images_of_any_shape_are_recognized(shape):
    data = build_unlabeled(generate_images(20, *shape))
    assert extend_provenance(None, data, "training").find_fitted_images(data).all()


def test_extension_adds_images_by_purpose_and_survives_json():
    extended = extend_provenance(PROVENANCE, OTHER_DIGITS[:50], "selection")
    assert extend_provenance(extended, OTHER_DIGITS[:50], "selection") == extended
    loaded = DataProvenance.model_validate_json(extended.model_dump_json())
    assert loaded.find_fitted_images(OTHER_DIGITS[:100]).tolist() == [True] * 50 + [False] * 50
    assert not loaded.find_fitted_images(OTHER_DIGITS[:100], training_only=True).any()
    assert not PROVENANCE.find_fitted_images(OTHER_DIGITS[:100]).any()
    assert loaded.unseen(DIGITS).pixels.equal(DIGITS.pixels[VALIDATION_INDICES])
    with pytest.raises(AthenaError, match="built on all of these 50"):
        loaded.unseen(OTHER_DIGITS[:50])


def test_hash_of_a_known_image_is_stable_across_releases():
    image = (torch.arange(48 * 48).view(1, 1, 48, 48) ** 2 // 977 % 256).byte()
    [record] = extend_provenance(None, build_unlabeled(image), "training").fitted
    assert (record.radius, record.hashes) == (4.33, "OGSmH1eGhQAy6S3453+TvQ==")


def test_record_is_compact_and_its_bits_do_not_predict_pixels():
    assert len(PROVENANCE.model_dump_json()) < 25 * len(DIGITS)
    records = (extend_provenance(None, DIGITS[index : index + 1], "training").fitted[0] for index in range(600))
    bits = np.stack([np.unpackbits(np.frombuffer(base64.b64decode(record.hashes), np.uint8)) for record in records])
    pixels = DIGITS.images.flatten(1).numpy()
    decoder = RidgeCV([1, 100, 10_000]).fit(bits[:500], pixels[:500])
    assert ((decoder.predict(bits[500:]) - pixels[500:]) ** 2).mean() > 0.85 * pixels[500:].var(0).mean()


def test_damaged_hashes_are_rejected():
    content = PROVENANCE.model_dump()
    content["fitted"][0]["hashes"] = "AAAA"
    with pytest.raises(ValidationError):
        DataProvenance.model_validate(content)


@pytest.mark.parametrize("has_marks", [False, True])
def test_records_of_formats_1_and_2_keep_their_behavior(has_marks):
    content = {"fingerprint": DIGITS.compute_fingerprint(), "images": 600, "validation": VALIDATION_INDICES.tolist()}
    marks = {"marks": DIGITS[VALIDATION_INDICES].compute_image_hashes()} if has_marks else {}
    provenance = extend_provenance(DataProvenance.model_validate(content | marks), OTHER_DIGITS[:10], "detector")
    assert provenance.find_fitted_images(DIGITS).equal(IS_TRAINING_IMAGE)
    assert provenance.find_fitted_images(DIGITS[1:]).equal(IS_TRAINING_IMAGE[1:] & has_marks)
    assert provenance.find_fitted_images(OTHER_DIGITS).sum() == 10


def test_exact_and_reencoded_duplicates_share_a_group():
    data = DIGITS[:200].concatenate(reencode_images(DIGITS[:50], quality=95)).concatenate(DIGITS[torch.full((40,), 3)])
    assert group_duplicate_images(data).tolist() == [*range(200), *range(50), *[3] * 40]
