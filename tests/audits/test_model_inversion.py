import torch

from athena import audits
from tests.support import FunctionModule, generate_images


def test_inversion_recovers_templates_of_linear_model():
    templates = torch.nn.functional.interpolate(generate_images(3, 1, 4, 4), (16, 16), mode="bilinear")
    weights = (templates - templates.mean(0)).flatten(1)
    model = FunctionModule(lambda images: (images.flatten(1) - 0.3) @ weights.T)
    correlations = audits.inversion(model, (templates, [0, 1, 2]), queries=600, steps=30).figures["likeness"]
    assert correlations["directly"] > 0.9
    assert correlations["through a copy"] > 0.6
