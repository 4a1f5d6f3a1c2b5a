"""Compare `load_model` with the models' own pipelines, and an ONNX export with its torch model."""

import csv
import tempfile
import time
from pathlib import Path

import click
import timm
import torch
from PIL import Image

import athena
from athena.core.inputs import as_images

TIMM_NAME = "timm/resnet18.a1_in1k"
NAMES = "google/vit-base-patch16-224", "microsoft/resnet-50", TIMM_NAME


def load_own_pipeline(name):
    """Return the library's own functions from a Pillow image to a tensor, and from a batch of those to logits."""
    if name.startswith("timm/"):
        network = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
        return timm.data.create_transform(**timm.data.resolve_model_data_config(network)), network
    import transformers

    pipeline = transformers.pipeline("image-classification", name, device="cpu")
    return lambda image: pipeline.preprocess(image)["pixel_values"][0], lambda batch: pipeline.model(batch).logits


@torch.no_grad()
def compare_pipeline(name, paths, image_count):
    preprocess, classify = load_own_pipeline(name)
    model = athena.load_model(name, device="cpu")
    expected_inputs = torch.stack([preprocess(Image.open(path)) for path in paths])
    images = as_images([Image.open(path) for path in paths], shape=model.shape)
    errors = (images - (expected_inputs * model.model.std + model.model.mean)).flatten(1).abs().amax(1)
    print(
        f"{name}: {int((errors < 1e-5).sum())} of {len(paths)} inputs are identical (largest error {errors.max():.1e})"
    )
    indices = torch.linspace(0, len(paths) - 1, image_count).long()
    expected_logits = classify(expected_inputs[indices])
    logits = model(images[indices])
    match_count = int((logits.argmax(1) == expected_logits.argmax(1)).sum())
    largest_error = (logits - expected_logits).abs().max()
    print(f"{name}: {match_count} of {image_count} predictions are equal (largest logit error {largest_error:.1e})")


def compute_gradient(model, images, labels):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(torch.nn.functional.cross_entropy(model(images), labels), images)[0]


def compare_onnx_export(paths, labels, image_count, eps, side):
    model = athena.load_model(TIMM_NAME, shape=(3, side, side), device="cpu")
    indices = torch.linspace(0, len(paths) - 1, image_count).long()
    images = as_images([Image.open(paths[index]) for index in indices], shape=model.shape)
    labels = labels[indices]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "resnet18.onnx")
        dynamic_shapes = ({0: torch.export.Dim("batch")},)
        torch.onnx.export(model.model.model, (images[:2],), path, dynamic_shapes=dynamic_shapes, verbose=False)
        exported = athena.load_model(path, mean=model.model.mean, std=model.model.std, device="cpu")
    (surrogate,) = exported.get_surrogates().values()
    expected_gradient = compute_gradient(model, images, labels)
    error = (compute_gradient(surrogate, images, labels) - expected_gradient).norm() / expected_gradient.norm()
    print(f"ONNX surrogate: the relative error of the gradient is {error:.1e}")
    for name, classifier in {"torch": model, "ONNX": exported}.items() if eps else ():
        start_time = time.process_time()
        threat = athena.Threat("linf", eps / 255)
        result = athena.evaluate(classifier, (images, labels), threat, effort="quick", progress=False)
        seconds = time.process_time() - start_time
        print(f"{name}: clean {result.clean_accuracy:.1%}, robust {result.robust_accuracy}, {seconds:.0f} s of CPU")


@click.command(help=__doc__)
@click.argument("label_file", type=click.Path(exists=True, path_type=Path))
@click.option("--only", type=click.Choice(["pipelines", "onnx"]), help="Run one of the two comparisons.")
@click.option("--images", default=8, help="The number of images that go through each network.")
@click.option("--eps", default=0.1, help="The L-inf budget of the evaluation, in units of 1/255. 0 skips it.")
@click.option("--side", default=224, help="The image size of the ONNX export.")
def main(label_file, only, images, eps, side):
    """LABEL_FILE is a CSV file of ImageNet photos, with a header and the columns file and class_index."""
    with label_file.open(newline="") as file:
        rows = list(csv.DictReader(file))
    paths = [label_file.parent / row["file"] for row in rows]
    for name in NAMES if only != "onnx" else ():
        compare_pipeline(name, paths, images)
    if only != "pipelines":
        compare_onnx_export(paths, torch.tensor([int(row["class_index"]) for row in rows]), images, eps, side)


if __name__ == "__main__":
    main()
