import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, models, transforms

import athena
from athena import AthenaError, Data
from athena.classifiers import SingleModelClassifier
from athena.classifiers.matching import find_fitted_images, load_evaluation_data, require_class_names
from athena.core.image_io import to_pil_image
from athena.data.provenance import DataProvenance
from tests.data.support import get_levels, save_image, save_npz, write_images
from tests.support import build_linear_classifier, generate_images, get_test_data_path

SHAPE = (1, 3, 3)
IMAGENET_CLASSES = models.ResNet18_Weights.DEFAULT.meta["categories"]


def build_classifier(classes):
    """Return a linear classifier with these class names, or with this number of unnamed classes."""
    if isinstance(classes, int):
        return SingleModelClassifier(build_linear_classifier(classes, SHAPE), shape=SHAPE)
    return SingleModelClassifier(build_linear_classifier(len(classes), SHAPE), shape=SHAPE, classes=classes)


def build_one_image_per_class(names):
    return Data(generate_images(len(names), *SHAPE), range(len(names)), names)


@pytest.mark.parametrize(
    ("data_classes", "model_classes", "expected_labels"),
    [
        (["dog", "cat"], ["ant", "cat", "dog"], [2, 1]),
        (["Great_Dane", "tench"], ["tench, Tinca tinca", "great dane"], [1, 0]),
        (["cafe\u0301", "tea"], ["tea", "caf\u00e9"], [1, 0]),
        (["caf\u00e9", "tea"], ["tea", "cafe\u0301"], [1, 0]),
        (["0", "2"], ["ant", "cat", "dog"], [0, 2]),
        (["01", "07"], 10, [1, 7]),
        (["1", "2", "3"], 3, [0, 1, 2]),
        (["1", "2", "3"], 4, [1, 2, 3]),
        (["1", "2", "3"], ["0", "1", "2"], [0, 1, 2]),
        (["1", "2", "3"], ["3", "2", "1"], [2, 1, 0]),
        (["cat", "dog"], 2, [0, 1]),
        (["n01440764", "n15075141"], IMAGENET_CLASSES, [0, 999]),
        (["n01440764", "n02012849"], ["background", *IMAGENET_CLASSES], [1, 135]),
        (["n01443537", "n03126707"], 1000, [1, 517]),
    ],
)
def test_classes_are_matched_and_matching_again_changes_nothing(data_classes, model_classes, expected_labels):
    model = build_classifier(model_classes)
    data = load_evaluation_data(model, build_one_image_per_class(data_classes))
    assert data.labels.tolist() == expected_labels
    assert load_evaluation_data(model, data[1:]).labels.tolist() == expected_labels[1:]


@pytest.mark.parametrize(
    ("data_classes", "model_classes", "message"),
    [
        (["cat", "dog"], ["ant", "cat"], "no class named dog"),
        (["cat", "dog"], 3, "no class named cat, dog.*--classes"),
        (["1", "2", "3"], ["ant", "cat", "dog"], "no class named 3"),
        (["0", "1", "other"], ["0", "1", "2"], "no class named other"),
        (["Cat", "cat"], ["cat", "dog"], "both match"),
        (["1", "01"], 5, "both match"),
        (["crane"], ["crane, bird", "crane, machine"], "no class named crane"),
    ],
)
def test_classes_that_would_merge_or_vanish_are_an_error(data_classes, model_classes, message):
    with pytest.raises(AthenaError, match=message):
        load_evaluation_data(build_classifier(model_classes), build_one_image_per_class(data_classes), max_images=1)


def test_labels_do_not_depend_on_the_sample(tmp_path):
    write_images(tmp_path, "1/a.png", "2/a.png", "3/a.png")
    for seed in range(6):
        data = load_evaluation_data(build_classifier(3), tmp_path, max_images=1, seed=seed)
        assert (data.labels + 1).tolist() == get_levels(data)


def test_image_folder_keeps_its_labels_unless_the_model_has_names(tmp_path):
    names = [str(index) for index in range(12)]
    write_images(tmp_path, *(f"{name}/a.png" for name in names))
    dataset = datasets.ImageFolder(tmp_path, transforms.Compose([transforms.Grayscale(), transforms.PILToTensor()]))
    for source in (dataset, DataLoader(dataset, 5)):
        assert load_evaluation_data(build_classifier(12), source).labels.tolist() == dataset.targets
    by_name = load_evaluation_data(build_classifier(names), dataset)
    assert (by_name.labels + 1).tolist() == get_levels(by_name)


def test_bare_labels_are_values_of_numeric_aliases_but_a_class_index_is_not(tmp_path):
    model = build_classifier(["1", "2", "7"])
    model.class_aliases = {"1": 0, "2": 1, "7": 2}
    data = load_evaluation_data(model, (generate_images(2, *SHAPE), [7, 1]))
    assert data.labels.tolist() == load_evaluation_data(model, data).labels.tolist() == [2, 0]
    (write_images(tmp_path, "a.png") / "labels.csv").write_text("file,class_index\na.png,2\n")
    assert load_evaluation_data(model, tmp_path).labels.tolist() == [2]


def test_wordnet_ids_in_file_names_agree_with_the_label_file_of_the_imagenet_sample(tmp_path):
    for file in sorted(get_test_data_path("imagenet-sample").glob("*.jpg"))[::25]:
        write_images(tmp_path, file.name)
    data = load_evaluation_data(build_classifier(1000), tmp_path)
    assert data.labels.tolist() == list(range(0, 1000, 100)) and not data.labels_are_predictions
    assert load_evaluation_data(build_classifier(["cat", "dog"]), tmp_path).labels_are_predictions


def test_model_without_names_needs_them_only_for_named_directories():
    require_class_names(build_classifier(2), build_one_image_per_class(["1", "2"]))
    require_class_names(build_classifier(["dog", "cat"]), build_one_image_per_class(["cat", "dog"]))
    with pytest.raises(AthenaError, match="--classes"):
        require_class_names(build_classifier(2), build_one_image_per_class(["cat", "dog"]))


@pytest.mark.parametrize("form", ["tensor", "two tensors", "Pillow", "loader", "directory", "npy"])
def test_unlabeled_images_get_the_predictions_of_the_model(form, tmp_path, capsys):
    model = build_classifier(["ant", "cat", "dog"])
    images = (generate_images(2 if form == "two tensors" else 9, *SHAPE) * 255).byte()
    for index, image in enumerate(images):
        save_image(tmp_path / "flat" / f"{index}.png", to_pil_image(image / 255))
    np.save(tmp_path / "images.npy", images.numpy())
    source = {
        "tensor": images,
        "two tensors": list(images),
        "Pillow": [Image.fromarray(image[0].numpy()) for image in images],
        "loader": DataLoader(TensorDataset(images), 4),
        "directory": tmp_path / "flat",
        "npy": tmp_path / "images.npy",
    }[form]
    data = load_evaluation_data(model, source)
    assert data.labels.equal(model.model(images / 255).argmax(1)) and data.classes == ["ant", "cat", "dog"]
    assert data[:1].labels_are_predictions and data.notes[0] in capsys.readouterr().err
    with pytest.raises(AthenaError, match="have no labels"):
        athena.load_data(source)


def test_rejected_unlabeled_image_gets_its_best_class():
    class RejectingClassifier(SingleModelClassifier):
        def predict(self, images):
            return torch.full((len(images),), -1)

    images = generate_images(9, *SHAPE)
    data = load_evaluation_data(RejectingClassifier(build_linear_classifier(3, SHAPE)), images)
    assert data.labels.equal(build_linear_classifier(3, SHAPE)(images).argmax(1))


def test_fitted_images_are_left_out_of_files_and_flagged_in_memory(digits, tmp_path, capsys):
    network = build_linear_classifier(10, (1, 8, 8))
    network.provenance = DataProvenance.from_split(digits[:40], torch.arange(10), "calibration")
    model = nn.Sequential(nn.Identity(), network)
    path = save_npz(tmp_path / "data.npz", digits[:50])
    data = load_evaluation_data(model, path)
    assert data.pixels.equal(digits[:10].concatenate(digits[40:50]).pixels)
    assert "30 of the 50" in data.notes[0] and data.notes[0] in capsys.readouterr().err
    assert len(load_evaluation_data(model, path, max_images=15)) == 15
    assert len(load_evaluation_data(model, path, for_fitting=True)) == 50
    assert len(load_evaluation_data(model, digits[:50])) == 50
    assert find_fitted_images(model, digits[:50]).nonzero().flatten().tolist() == list(range(10, 40))
    with pytest.raises(AthenaError, match="built on all of these"):
        load_evaluation_data(model, save_npz(tmp_path / "fitted.npz", digits[10:40]))
