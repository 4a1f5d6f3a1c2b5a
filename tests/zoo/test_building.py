import pytest
import torch
from PIL import Image
from torch import nn

import athena
from athena import AthenaError
from athena.classifiers.matching import load_evaluation_data
from athena.transforms import resolve_transform_set
from athena.zoo.splitting import split_by_class, split_by_hash
from tests.support import DEVICES, generate_images, load_fashion_mnist
from tests.zoo.support import SMALL_DIGITS, flatten_weights, run_train_command, train_tiny_zoo, write_class_directories


def build_linear_network(shape, class_count):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(class_count))


def test_zoo_learns_and_loads_with_identical_logits(zoo, digits):
    loaded = athena.load_zoo(zoo.directory, device="cpu")
    assert (loaded.ensemble().predict(digits.images) == digits.labels).float().mean() > 0.95
    assert loaded.ensemble().member_logits(digits.images).equal(zoo.ensemble().member_logits(digits.images))
    assert loaded.undefended(digits.images).equal(zoo.undefended(digits.images))
    assert [member.name for member in loaded.members] == ["rotate90", "filter_median", "compress_jpeg_quality_50"]
    assert not loaded.ensemble().is_private


@pytest.mark.parametrize("device", DEVICES)
def test_zoo_learns_fashion_mnist(device):
    zoo = train_tiny_zoo(data=load_fashion_mnist("train")[:2000], transforms=["filter_sobel"], epochs=2, device=device)
    test = load_fashion_mnist()[:500]
    assert (zoo.ensemble().predict(test.images) == test.labels).float().mean() > 0.78


def test_member_weights_depend_on_seed_and_name_but_not_on_other_members():
    generator_state = torch.get_rng_state()
    weights = flatten_weights(train_tiny_zoo().members[1])
    assert weights.equal(flatten_weights(train_tiny_zoo(transforms=["noise_gaussian"]).members[0]))
    assert not weights.equal(flatten_weights(train_tiny_zoo(transforms=["noise_gaussian"], seed=1).members[0]))
    assert torch.get_rng_state().equal(generator_state)


def test_validation_images_do_not_affect_the_weights():
    options = {"transforms": ["rotate90"], "network": "mlp", "augment": True}
    zoo = train_tiny_zoo(**options)
    validation_indices = zoo.manifest.data.validation
    assert len(validation_indices) == 20
    assert zoo.unseen(SMALL_DIGITS).images.equal(SMALL_DIGITS.images[validation_indices])
    images = SMALL_DIGITS.images.clone()
    images[validation_indices] = generate_images(20, 1, 8, 8)
    other_zoo = train_tiny_zoo(data=(images, SMALL_DIGITS.labels), **options)
    assert flatten_weights(other_zoo.members[0]).equal(flatten_weights(zoo.members[0]))


@pytest.mark.parametrize("partition_count", [None, 3])
def test_copies_of_an_image_are_never_on_both_sides_of_the_split(partition_count):
    perturbed_copies = (SMALL_DIGITS.images + generate_images(200, 1, 8, 8) / 255).clamp(0, 1)
    images = torch.cat([SMALL_DIGITS.images, SMALL_DIGITS.images, perturbed_copies])
    data = athena.Data(images, SMALL_DIGITS.labels.repeat(3))
    split = split_by_hash(data, partition_count, 0.4, 0) if partition_count else split_by_class(data, 0.1, 0)
    assert len(split.validation_indices) >= 60
    assert not torch.isin(split.validation_indices % 200, split.training_indices % 200).any()


def test_undefended_network_and_baselines_are_evaluated_without_their_training_images(tmp_path):
    directory = write_class_directories(tmp_path / "images", SMALL_DIGITS)
    train_tiny_zoo(tmp_path / "zoo", directory, transforms=["clean"], network="mlp", baselines="linf 0.1")
    zoo = athena.load_zoo(tmp_path / "zoo")
    for model in (zoo.undefended, *zoo.baselines.values(), zoo.members[0]):
        assert len(load_evaluation_data(model, directory)) == 20


def test_output_directory_inside_the_data_directory_is_not_a_class(tmp_path):
    write_class_directories(tmp_path, SMALL_DIGITS[:60])
    arguments = tmp_path, "--network", "mlp", "--epochs", 1, "--out", tmp_path / "runs" / "zoo"
    run_train_command(*arguments, "--transforms", "clean")
    result = run_train_command(*arguments, "--transforms", "rotate90")
    assert result["classes"] == SMALL_DIGITS.classes
    assert list(result["validation_accuracy"]) == ["undefended", "clean", "rotate90"]


def test_color_images_get_the_color_set_by_default():
    data = generate_images(20, 3, 8, 8), torch.arange(20) % 2
    zoo = train_tiny_zoo(data=data, transforms=None, network=build_linear_network)
    expected_names = [transform.name for transform in resolve_transform_set("small-colour")]
    assert [member.name for member in zoo.members] == expected_names


def test_train_command_takes_a_shipped_recipe_by_name(tmp_path):
    run_train_command("digits", "--recipe", "mnist-partitions", "--partitions", 3, "--epochs", 1, "--out", tmp_path)
    assert [member.name for member in athena.load_zoo(tmp_path).members] == [f"deskew-part-{i}" for i in range(3)]


@pytest.mark.parametrize("text", ["epoch = 3", 'network = "vgg"', "warm_start = true", 'detector = "both"'])
def test_invalid_recipe_creates_no_output_directory(tmp_path, text):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(AthenaError):
        train_tiny_zoo(tmp_path / "zoo", recipe=tmp_path / "recipe.toml")
    assert not (tmp_path / "zoo").exists()


@pytest.mark.parametrize("sizes", [[(400, 300), (400, 300), (90, 500)], [(1200, 900)]], ids=["mixed", "camera"])
def test_photos_are_loaded_at_a_size_that_suits_the_network(tmp_path, sizes):
    photos = tmp_path / "photos"
    for index in range(6):
        (photos / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", sizes[index % len(sizes)], (40 * index, 0, 0)).save(photos / f"{index % 2}/{index}.jpg")
    assert train_tiny_zoo(data=photos, transforms=["clean"]).shape == (3, 48, 64)
    assert train_tiny_zoo(data=photos, transforms=["clean"], network=build_linear_network).shape == (3, 168, 224)
    train_tiny_zoo(tmp_path / "zoo", athena.load_data(photos, size=(24, 20)), transforms=["clean"])
    assert train_tiny_zoo(tmp_path / "zoo", photos, transforms=["flip_both"]).shape == (3, 24, 20)
