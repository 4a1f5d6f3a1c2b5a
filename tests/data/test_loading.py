import gzip
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import athena
from athena import AthenaError, Data
from tests.support import generate_images, get_test_data_path, load_fashion_mnist

PIXELS = (generate_images(6, 5, 4) * 255).byte().numpy()
LABELS = np.uint8([0, 1, 2, 0, 1, 2])


def encode_idx(array):
    return struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_idx(directory, suffix=""):
    directory.mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        for name, array in (("images-idx3", PIXELS), ("labels-idx1", LABELS)):
            (directory / f"{prefix}-{name}-ubyte{suffix}").write_bytes(
                gzip.compress(encode_idx(array)) if suffix else encode_idx(array)
            )


def assert_equals_sample(data):
    assert data.images.equal(torch.from_numpy(PIXELS)[:, None] / 255)
    assert data.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_directory_loads_and_a_truncated_file_is_named(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    assert_equals_sample(athena.load_data(tmp_path, "test"))
    damaged_path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    damaged_path.write_bytes(damaged_path.read_bytes()[:-9])
    with pytest.raises(AthenaError, match=f"{damaged_path.name} is damaged"):
        athena.load_data(tmp_path)


@pytest.mark.parametrize(
    "keys", [("images", "labels"), ("x_train", "y_train"), ("train_images", "train_labels"), ("X", "y")]
)
def test_npz_file_loads_under_common_array_names(tmp_path, keys):
    np.savez(tmp_path / "set.npz", **{keys[0]: PIXELS[..., None], keys[1]: LABELS[:, None]})
    assert_equals_sample(athena.load_data(tmp_path / "set.npz"))


def test_invalid_npz_file_is_an_error(tmp_path):
    np.savez(tmp_path / "pickle.npz", images=np.array([{}]), labels=LABELS)
    np.savez(tmp_path / "keys.npz", foo=PIXELS)
    (tmp_path / "text.npz").write_text("hello")
    for name, message in [("pickle", "plain arrays"), ("keys", "It holds: foo"), ("text", "not a readable")]:
        with pytest.raises(AthenaError, match=message):
            athena.load_data(tmp_path / f"{name}.npz")


def test_in_memory_sources_give_the_same_data():
    pairs = TensorDataset(torch.from_numpy(PIXELS), torch.from_numpy(LABELS))
    samples = [{"image": image, "label": label, "id": 0} for image, label in pairs]
    loaders = [DataLoader(dataset, batch_size) for dataset in (pairs, samples) for batch_size in (4, 1, None)]
    for source in ((PIXELS, LABELS), {"x": PIXELS, "y": LABELS}, pairs, Subset(pairs, range(6)), samples, *loaders):
        assert_equals_sample(athena.load_data(source))
    assert athena.load_data(list(pairs)[:2]).labels.tolist() == [0, 1]


def test_string_labels_become_classes():
    data = athena.load_data((PIXELS, np.array(["dog", "cat"] * 3)))
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [1, 0] * 3)


def test_concatenated_datasets_with_different_classes_are_an_error():
    parts = [TensorDataset(torch.from_numpy(PIXELS), torch.zeros(6)) for _ in range(2)]
    parts[0].classes = ["cat"]
    parts[1].classes = ["dog"]
    with pytest.raises(AthenaError, match="labels would merge"):
        athena.load_data(ConcatDataset(parts))


@pytest.mark.parametrize("wrap", [lambda *tensors: tensors, lambda *tensors: DataLoader(TensorDataset(*tensors), 4)])
def test_error_for_flat_feature_vectors_names_their_shape(wrap):
    with pytest.raises(AthenaError, match=r"flat feature vectors of shape \((6, 20|20,)\)"):
        athena.load_data(wrap(generate_images(6, 20), torch.from_numpy(LABELS)))


def test_truncated_files_with_huge_headers_are_errors(tmp_path):
    write_idx(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2**13, 2**10, 2**10))
    tracemalloc.start()
    with pytest.raises(AthenaError, match="declares 8,589,934,592 bytes, but 0 follow"):
        athena.load_data(tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**26
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (2**30, 2**30)})
    with pytest.raises(AthenaError, match="damaged"):
        athena.load_data(tmp_path / "huge.npz")


@pytest.mark.parametrize(("name", "directory"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_named_datasets_load_through_torchvision(tmp_path, name, directory):
    write_idx(tmp_path / directory / "raw")
    data = athena.load_data(name, "test", root=tmp_path)
    assert_equals_sample(data)
    assert len(data.classes) == 10


@pytest.mark.parametrize(
    ("name", "class_name", "label_key"), [("cifar10", "CIFAR10", "labels"), ("cifar100", "CIFAR100", "fine_labels")]
)
def test_cifar_loads_through_torchvision(tmp_path, monkeypatch, name, class_name, label_key):
    import pickle

    from torchvision.datasets import cifar

    dataset = getattr(cifar, class_name)
    pixels = (generate_images(2, 3, 32, 32) * 255).byte()
    directory = tmp_path / dataset.base_folder
    directory.mkdir()
    (directory / dataset.test_list[0][0]).write_bytes(
        pickle.dumps({"data": pixels.flatten(1).numpy(), label_key: [1, 0]})
    )
    (directory / dataset.meta["filename"]).write_bytes(pickle.dumps({dataset.meta["key"]: ["cat", "dog"]}))
    monkeypatch.setattr(cifar, "check_integrity", lambda *arguments: True)
    data = athena.load_data(name, "test", root=tmp_path)
    assert data.pixels.equal(pixels)
    assert (data.labels.tolist(), data.classes) == ([1, 0], ["cat", "dog"])


def test_public_datasets_have_their_published_counts():
    assert load_fashion_mnist().labels.bincount().tolist() == [1000] * 10
    assert athena.load_data(get_test_data_path("mnist"), "test").labels.bincount()[:3].tolist() == [980, 1135, 1032]


def test_digits_splits_are_disjoint(digits):
    train = athena.load_data("digits")
    assert len(train) + len(digits) == 1797
    assert torch.cdist(train.images.flatten(1), digits.images.flatten(1)).min() > 0.1


def test_unknown_names_get_suggestions():
    with pytest.raises(AthenaError, match="Did you mean 'fashion-mnist'"):
        athena.load_data("fashion_mnist")
    with pytest.raises(AthenaError, match="Unknown split"):
        athena.load_data("digits", "validation")


def test_classes_are_matched_by_name():
    data = Data(PIXELS, LABELS % 2, ["dog", "cat"])
    assert data.with_classes(["ant", "cat", "dog"]).labels.tolist() == [2, 1, 2, 2, 1, 2]
    with pytest.raises(AthenaError, match="no class named dog"):
        data.with_classes(["ant", "cat"])
    with pytest.raises(AthenaError, match="out of range"):
        Data(PIXELS, LABELS).with_classes(["ant", "cat"])


def test_fingerprint_depends_on_content_and_not_on_dtype():
    data = Data(PIXELS, LABELS)
    assert data.compute_fingerprint() == Data(data.images, LABELS).compute_fingerprint()
    variants = [data, Data(PIXELS ^ 1, LABELS), Data(PIXELS, LABELS[::-1])]
    assert len({variant.compute_fingerprint() for variant in variants}) == 3
