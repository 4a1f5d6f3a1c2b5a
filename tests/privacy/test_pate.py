import io

import numpy as np
import pytest
import torch
from PIL import Image

import athena
from athena import AthenaError
from athena.privacy import find_copies, pate
from tests.zoo.support import SMALL_DIGITS, run_train_command

DIGITS = athena.load_data("digits")


def encode_as_jpeg(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels[0].numpy()).save(file, "JPEG", quality=quality)
    return torch.from_numpy(np.array(Image.open(file)))[None]


def test_only_the_student_is_saved(tmp_path, digits):
    student = athena.train_pate(DIGITS, digits.images, epsilon=30, teachers=25, out=tmp_path, progress=False)
    zoo = athena.load_zoo(tmp_path)
    assert (zoo.ensemble().predict(DIGITS.images) == DIGITS.labels).float().mean() > 0.7
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["clean.safetensors", "manifest.json"]
    assert zoo.manifest.data is None
    assert zoo.privacy.epsilon == 30
    assert zoo.ensemble().is_private
    assert "dependent" not in repr(student) + (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize(("network", "learning_rate"), [("small-cnn", 4e-3), ("timm/test_resnet", 3e-4)])
def test_the_student_has_the_learning_rate_of_its_network(monkeypatch, digits, network, learning_rate):
    def report_settings(data, transform, network, training, *arguments):
        raise AthenaError(f"{training.optimizer} at {training.learning_rate};")

    monkeypatch.setattr(pate, "_train_student", report_settings)
    options = {"teachers": 6, "network": network, "progress": False}
    with pytest.raises(AthenaError, match=f"adamw at {learning_rate};"):
        athena.train_pate(SMALL_DIGITS[:60], digits[:40], epsilon=100, **options)


def test_too_small_a_budget_raises_an_error(tmp_path):
    arguments = "digits", "--pate", "digits", "--partitions", 5, "--epsilon", 1, "--out", tmp_path
    assert "more teachers" in run_train_command(*arguments, exit_code=1)


def test_one_inserted_sample_changes_the_logits_of_one_teacher(monkeypatch, digits):
    teacher_logits = []

    def record_logits(teachers, public_data, *arguments):
        teacher_logits.append(teachers.member_logits(public_data.pixels))
        raise AthenaError("stop")

    monkeypatch.setattr(pate, "_query_teachers", record_logits)
    for sample_count in (60, 61):
        with pytest.raises(AthenaError, match="stop"):
            athena.train_pate(SMALL_DIGITS[:sample_count], digits[:40], epsilon=100, teachers=6, progress=False)
    assert (teacher_logits[0] != teacher_logits[1]).flatten(1).any(1).sum() == 1


@pytest.mark.parametrize(("copy_count", "jpeg_quality"), [(1, None), (1, 95), (30, 75)])
def test_private_images_in_the_public_set_raise_an_error(digits, copy_count, jpeg_quality):
    copies = [encode_as_jpeg(pixels, jpeg_quality) if jpeg_quality else pixels for pixels in DIGITS.pixels[:copy_count]]
    with pytest.raises(AthenaError, match="copies of private ones"):
        athena.train_pate(DIGITS, torch.cat([digits.pixels, torch.stack(copies)]), epsilon=30, teachers=25)


def test_find_copies_flags_the_copies_and_no_similar_image(digits):
    assert find_copies(digits.concatenate(DIGITS[:2]), DIGITS).nonzero().flatten().tolist() == [360, 361]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 0.5}, "delta must be below"),
        ({"delta": 1 / 200}, "delta must be below"),
        ({"warm_start": True}, "warm_start was removed"),
        ({"detector": "both"}, "Unknown train_pate option"),
        ({"transform": "augment_feature_std_norm"}, "leak statistics"),
    ],
)
def test_options_that_would_void_the_guarantee_are_rejected(digits, options, message):
    with pytest.raises(AthenaError, match=message):
        athena.train_pate(SMALL_DIGITS, digits.images, epsilon=60, teachers=12, **options)
