import json
from itertools import combinations_with_replacement, product

import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn

import athena
from athena import AthenaError, Ensemble
from athena.cli import main
from athena.ensemble.guarantees import certify_votes
from athena.zoo.splitting import split_by_hash
from tests.support import DEVICES, generate_images
from tests.zoo.support import SMALL_DIGITS, flatten_weights, run_train_command, train_tiny_zoo, write_class_directories


def train_partitioned_zoo(data=SMALL_DIGITS, **options):
    defaults = {"transforms": ["clean", "rotate90"], "partitions": 5, "epochs": 2}
    return train_tiny_zoo(data=data, **defaults | options)


def count_changed_members(first_zoo, second_zoo):
    member_pairs = zip(first_zoo.members, second_zoo.members, strict=True)
    return sum(not flatten_weights(first).equal(flatten_weights(second)) for first, second in member_pairs)


def test_certificate_is_exact_for_every_vote_of_five_members():
    votes = torch.tensor(list(product(range(3), repeat=5)))
    winners = nn.functional.one_hot(votes).sum(1).argmax(1)
    changed_vote_counts = (votes[:, None] != votes).sum(2).masked_fill(winners[:, None] == winners, 99)
    certificate = certify_votes(votes.T, 3)
    assert certificate.labels.equal(winners)
    assert certificate.radius.equal(changed_vote_counts.amin(1) - 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("network", ["scatter-linear", "small-cnn"])
def test_one_sample_changes_one_member_and_the_order_changes_none(network, device):
    options = {"network": network, "device": device, "validation": 0, "epochs": None, "partitions": 3}
    zoo = train_partitioned_zoo(SMALL_DIGITS[:48], **options)
    assert count_changed_members(zoo, train_partitioned_zoo(SMALL_DIGITS[torch.arange(48).flip(0)], **options)) == 0
    for neighbor in (SMALL_DIGITS[1:48], SMALL_DIGITS[:49]):
        assert count_changed_members(zoo, train_partitioned_zoo(neighbor, **options)) == 1


@pytest.mark.parametrize(
    ("file_name", "mode", "size", "declaration"),
    [
        ("0/inserted.png", "RGB", (8, 8), "shape"),
        ("0/inserted.png", "L", (100, 9), "shape"),
        ("zebra/inserted.png", "L", (8, 8), "classes"),
    ],
)
def test_inserted_file_cannot_change_the_shape_or_the_classes(tmp_path, file_name, mode, size, declaration):
    directory = write_class_directories(tmp_path, SMALL_DIGITS[:60])
    declared = {declaration: {"shape": (1, 8, 8), "classes": [*SMALL_DIGITS.classes, "zebra"]}[declaration]}
    original_zoo = train_partitioned_zoo(athena.load_data(directory, **declared), validation=0)
    (directory / file_name).parent.mkdir(exist_ok=True)
    Image.new(mode, size, "red").save(directory / file_name)
    for source in (directory, athena.load_data(directory)):
        with pytest.raises(AthenaError, match=f"Declare the {declaration}"):
            train_partitioned_zoo(source)
    poisoned_zoo = train_partitioned_zoo(athena.load_data(directory, **declared), validation=0)
    assert count_changed_members(original_zoo, poisoned_zoo) == 1


def test_inferred_class_needs_more_samples_than_any_certificate_covers():
    def add_class(sample_count):
        images = torch.cat([SMALL_DIGITS.images, generate_images(sample_count, 1, 8, 8)])
        return images, torch.cat([SMALL_DIGITS.labels, torch.full((sample_count,), 10)])

    with pytest.raises(AthenaError, match="'10' has fewer than 3"):
        train_partitioned_zoo(add_class(2))
    assert len(train_partitioned_zoo(add_class(3)).classes) == 11


def test_train_command_declares_the_shape_and_the_classes(tmp_path):
    directory = write_class_directories(tmp_path / "images", SMALL_DIGITS[:15])
    Image.new("RGB", (30, 20), "red").save(directory / "1" / "inserted.png")
    (tmp_path / "classes.txt").write_text("\n".join([*SMALL_DIGITS.classes, "other"]))
    arguments = directory, "--partitions", 3, "--epochs", 1, "--out", tmp_path / "zoo"
    assert "--shape" in run_train_command(*arguments, "--size", 8, 8, exit_code=1)
    assert "--classes" in run_train_command(*arguments, "--shape", 1, 8, 8, exit_code=1)
    result = run_train_command(*arguments, "--shape", 1, 8, 8, "--classes", tmp_path / "classes.txt")
    assert result["classes"][-1] == "other"


def test_default_transformations_for_photos_can_be_certified():
    data = athena.Data(generate_images(2, 3, 96, 96), [0, 1], ["a", "b"])
    zoo = train_partitioned_zoo(data, transforms=None, partitions=7, validation=0)
    assert zoo.ensemble().certify_poisoning(data.images).radius.min() >= 0


def test_no_poisoning_within_the_certificate_changes_a_prediction():
    """Retrains after removing samples, or inserting mislabeled ones from a pool, in every combination."""
    levels = torch.tensor([10, 30, 50, 70, 90, 110, 150, 170, 190, 210, 230, 250, 20, 60, 200, 240], dtype=torch.uint8)
    labels = (levels > 128).long()
    labels[12:] = 1 - labels[12:]
    queries = torch.linspace(0, 1, 12).view(-1, 1, 1, 1)

    def train_defense(changed_indices):
        indices = [index for index in range(12) if index not in changed_indices]
        indices += [index for index in changed_indices if index >= 12]
        data = athena.Data(levels[indices].view(-1, 1, 1, 1), labels[indices], ["dark", "light"])
        return train_partitioned_zoo(data, transforms=["clean"], network="mlp", validation=0, seed=1).ensemble()

    certificate = train_defense(()).certify_poisoning(queries)
    assert certificate.radius.max() >= 1
    changed_prediction_count = 0
    for changed_indices in [*((index,) for index in range(16)), *combinations_with_replacement(range(10, 16), 2)]:
        is_changed = train_defense(changed_indices).predict(queries) != certificate.labels
        assert (certificate.radius[is_changed] < len(changed_indices)).all()
        changed_prediction_count += is_changed.sum()
    assert changed_prediction_count  # some poisoning did succeed, beyond the certificate


def test_validation_split_is_chosen_by_hash():
    indices = split_by_hash(SMALL_DIGITS, 3, 0.2, 0).validation_indices
    assert 25 < len(indices) < 55
    assert indices[indices < 150].equal(split_by_hash(SMALL_DIGITS[:150], 3, 0.2, 0).validation_indices)


def test_saved_zoo_certifies_through_the_predict_command(tmp_path, digits):
    zoo = train_partitioned_zoo(athena.load_data("digits"), out=tmp_path, partitions=15, epochs=8)
    certificate = athena.load_zoo(tmp_path).ensemble().certify_poisoning(digits.images)
    assert certificate.labels.equal(zoo.ensemble().predict(digits.images))
    assert certificate.accuracy(digits.labels, 3) > 0.7
    expected_logits = torch.stack([member(digits.images) for member in zoo.members])
    assert zoo.ensemble().member_logits(digits.images).allclose(expected_logits, atol=1e-4)
    result = CliRunner().invoke(main, ["predict", str(tmp_path), "digits", "--certify", "--json"])
    assert [row["certified"] for row in json.loads(result.stdout)] == certificate.radius.tolist()


def test_certificate_is_refused_for_shared_data_randomness_and_other_votes(zoo):
    valid_zoo = train_partitioned_zoo()
    mixed_members = [*valid_zoo.members[:2], *train_partitioned_zoo(seed=1).members[2:]]
    for defense, message in [
        (zoo.ensemble(), "shared data"),
        (train_partitioned_zoo(transforms=["augment_feature_std_norm"]).ensemble(), "fitted statistics"),
        (train_partitioned_zoo(transforms=["noise_gaussian"]).ensemble(), "random decision"),
        (valid_zoo.ensemble("random"), "partition_vote"),
        (valid_zoo.ensemble("majority"), "partition_vote"),
        (valid_zoo.ensemble(weights=[1, 2, 1, 1, 1]), "equal weights"),
        (Ensemble(valid_zoo.members * 2, "partition_vote"), "its own part"),
        (Ensemble(mixed_members, "partition_vote"), "one partitioning"),
    ]:
        with pytest.raises(AthenaError, match=message):
            defense.certify_poisoning(SMALL_DIGITS.images[:2])
