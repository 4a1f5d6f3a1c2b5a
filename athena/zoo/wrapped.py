"""A wrapped model in the saved format: one copy of its weights, shared by all members."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from athena.classifiers.adapters import ModelSource
from athena.classifiers.exported_programs import ExportedModel
from athena.classifiers.hubs import load_hub_model
from athena.classifiers.huggingface import HuggingFaceModel
from athena.classifiers.matching import probe_logits
from athena.classifiers.onnx_models import OnnxModel
from athena.classifiers.sources import open_model_source
from athena.core import seeds
from athena.core.checkpoints import resize_output_layers
from athena.core.errors import AthenaError
from athena.core.hardware import get_model_device
from athena.core.image_io import Shape
from athena.zoo.manifest import Manifest, MemberRecord
from athena.zoo.storage import read_tensors, read_weights
from athena.zoo.wrap_record import WrapRecord

_MAX_CORRECTION_RANK = 16


class LogitCorrection(nn.Module):
    """A low-rank correction of `class_count` logits, which zoos that were wrapped with `heads` hold for each member."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        rank = min(class_count, _MAX_CORRECTION_RANK)
        self.inner = nn.Linear(class_count, rank, bias=False)
        self.outer = nn.Linear(rank, class_count)
        for parameter in self.outer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the corrected `logits` [N,K]."""
        return logits + self.outer(self.inner(nn.functional.layer_norm(logits, logits.shape[1:])))


class CorrectedModel(nn.Module):
    """The shared network `base`, which returns logits, followed by one member's own `head`."""

    returns_logits = True

    def __init__(self, base: Any, head: LogitCorrection) -> None:
        super().__init__()
        self.base = base
        self.head = head
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        """Return the corrected logits [N,K] of `images` [N,C,H,W]."""
        return self.head(self.base(images))

    def get_surrogates(self) -> dict[str, nn.Module]:
        """Return the surrogates of `base` by name, each followed by `head`."""
        return {name: CorrectedModel(surrogate, self.head) for name, surrogate in self.base.get_surrogates().items()}


def compute_signature(network: nn.Module, shape: Shape) -> list[float]:
    """Return a few log-probabilities of `network` for fixed noise images in `shape`, by which it is recognized."""
    return probe_logits(network, shape).log_softmax(1)[:, :8].clamp_min(-30).flatten().tolist()


def build_wrap_record(source: ModelSource, base: Any, shape: Shape) -> WrapRecord:
    """Return the record of `source`, whose `NormalizedModel` is `base`. Its weights are `source.stored_module`."""
    return WrapRecord(
        kind=source.kind,
        mean=base.mean.flatten().tolist(),
        std=base.std.flatten().tolist(),
        is_bgr=source.is_bgr,
        crop=getattr(shape, "crop", None),
        preprocessing=getattr(shape, "preprocessing", None),
        output=source.output,
        signature=compute_signature(base, shape),
    )


def load_wrapped(
    directory: Path, manifest: Manifest, record: WrapRecord, supplied_model: Any
) -> tuple[nn.Module, list[nn.Module]]:
    """Load the wrapped model of the zoo in `directory`. No code from there is run.

    Args:
        directory: The zoo's directory.
        manifest: Its manifest.
        record: `manifest.wrapped`.
        supplied_model: The user's own module, factory, function or estimator, if that is what was wrapped.

    Returns:
        The model behind its normalization, and each member's network.

    Raises:
        AthenaError: If a file is damaged, or `supplied_model` is missing or is another model.
    """
    name = manifest.network.name
    if manifest.undefended is None:
        raise AthenaError(f"The manifest in {directory} is damaged: it names no file for the wrapped model.")
    if record.kind in ("module", "function") and supplied_model is None:
        raise AthenaError(
            f"{directory} wraps your own model, {name}. Supply it again: network=, or --network file.py:name."
        )
    with seeds.seeded(0, "placeholder weights"):
        model = _load_model(directory, manifest, manifest.undefended, record, supplied_model)
        heads = [LogitCorrection(len(manifest.classes)) for _ in manifest.members if record.heads]
    source = ModelSource(
        model,
        record.kind,
        name,
        manifest.shape,
        record.mean,
        record.std,
        manifest.classes,
        record.output,
        is_bgr=record.is_bgr,
    )
    base = source.build_network(default_output=0)  # 0.2.0 took the first of several outputs
    if record.kind == "function":
        signature = torch.tensor(compute_signature(base, manifest.shape))
        if len(signature) != len(record.signature) or not signature.allclose(torch.tensor(record.signature), atol=0.01):
            raise AthenaError(f"The supplied model's outputs differ from those of {name}, which {directory} wraps.")
    if record.fine_tuned:
        copies = [deepcopy(model) for _ in manifest.members]
        for member, model_copy in zip(manifest.members, copies, strict=True):
            read_weights(directory, member, model_copy)
        return base, [replace(source, model=model_copy).build_network() for model_copy in copies]
    for member, head in zip(manifest.members, heads, strict=False):
        read_weights(directory, member, head.eval().to(get_model_device(base, torch.device("cpu"))))
    return base, [CorrectedModel(base, head) for head in heads] or [base] * len(manifest.members)


def _load_model(
    directory: Path, manifest: Manifest, weights_record: MemberRecord, record: WrapRecord, supplied_model: Any
) -> nn.Module:
    tensors = read_tensors(directory, weights_record)
    if record.kind == "function":
        return open_model_source(supplied_model, classes=manifest.classes, mean=0, std=1).model
    if record.kind == "onnx":
        return OnnxModel(_get_bytes(tensors, "graph"))
    if record.kind == "pt2":
        return ExportedModel(tensors)
    model: nn.Module
    if record.kind == "huggingface":
        model = HuggingFaceModel.from_config(_get_bytes(tensors, "config"))
    elif record.kind == "module":
        model = deepcopy(supplied_model) if isinstance(supplied_model, nn.Module) else supplied_model()
    else:
        model = load_hub_model(manifest.network.name, pretrained=False).model
    resize_output_layers(model, tensors)
    del tensors  # `read_weights` holds a second copy
    read_weights(directory, weights_record, model)
    return model.eval() if model.training else model


def _get_bytes(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """Return the tensor `name`, or an empty one, which its reader reports as damaged."""
    return tensors.get(name, torch.zeros(0, dtype=torch.uint8))
