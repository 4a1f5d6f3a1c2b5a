import csv
import os

import torch
from torch import nn

from tests.cli.test_commands import run_command, run_json_command
from tests.data.support import write_images


class ThresholdClassifier(nn.Module):
    """A `Classifier` that is no ensemble. It rejects the gray level 2, although its scores never do."""

    shape = (1, 3, 3)
    classes = ("dark", "light")
    is_randomized = False

    def forward(self, images):
        return torch.tensor([1.0, 0.0]).expand(len(images), 2)

    def predict(self, images):
        levels = (images.mean((1, 2, 3)) * 255).round()
        return torch.where(levels == 2, -1, (levels > 2).long())


MODEL = f"{__file__}:ThresholdClassifier"


def test_rows_of_a_label_file_are_named_by_file_and_use_the_predict_method(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "labels.csv").write_text("file,label,split\nc.png,x,train\nb.png,x,test\na.png,y,train\n")
    rows = run_json_command("predict", MODEL, tmp_path / "labels.csv")
    assert [row["image"] for row in rows] == [str(tmp_path / name) for name in ("c.png", "b.png", "a.png")]
    assert [(row["label"], row["class"]) for row in rows] == [(1, "light"), (-1, "rejected"), (0, "dark")]
    assert "--partitions" in run_command("predict", MODEL, tmp_path, "--certify", exit_code=1).stderr


def test_file_name_that_is_not_utf8_is_printed_escaped(tmp_path):
    write_images(tmp_path, os.fsdecode(b"caf\xe9.png"))
    [row] = csv.DictReader(run_command("predict", MODEL, tmp_path, "--csv").stdout.splitlines())
    assert row["image"].endswith("caf\\udce9.png")
    assert row["image"] in run_command("predict", MODEL, tmp_path).stdout
