"""Wrapped models that were saved by 0.2.0."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import athena

DIRECTORY = Path(__file__).parent / "wrapped_0_2_0"


class TupleModel(nn.Sequential):
    def forward(self, images):
        logits = super().forward(images)
        return logits, -logits


@pytest.mark.parametrize("model_class", [nn.Sequential, TupleModel])
def test_zoo_with_heads_has_logits_of_release_0_2_0(model_class):
    def build_model():
        return model_class(nn.Flatten(), nn.Linear(36, 4), nn.BatchNorm1d(4))

    expected = json.loads((DIRECTORY / "expected.json").read_text())
    defense = athena.load_zoo(DIRECTORY, network=build_model, device="cpu").ensemble()
    logits = defense.member_logits(torch.tensor(expected["images"]))
    torch.testing.assert_close(logits, torch.tensor(expected["member_logits"]))


def test_missing_head_file_raises_error_that_names_it(tmp_path):
    shutil.copytree(DIRECTORY, tmp_path / "zoo", ignore=shutil.ignore_patterns("clean.*"))
    with pytest.raises(athena.AthenaError, match=r"clean\.safetensors is missing"):
        athena.load_zoo(tmp_path / "zoo", network=nn.Sequential(nn.Flatten(), nn.Linear(36, 4), nn.BatchNorm1d(4)))
