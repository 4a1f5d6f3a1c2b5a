"""The record of how a result was made: enough to repeat it, and nothing about a private model's data."""

import hashlib
import platform
from typing import Any

import torch
from torch import nn

from athena.attacks.attacked_model import AttackedModel
from athena.core.versions import collect_versions
from athena.data import Data
from athena.evaluation.context import EvaluationContext
from athena.evaluation.plans import EFFORTS, Effort

RunRecord = dict[str, Any]


def build_run_record(context: EvaluationContext, effort_name: str, effort: Effort | None = None) -> RunRecord:
    """Describe the run of `context` as JSON.

    Args:
        context: The evaluation.
        effort_name: A key of `EFFORTS`.
        effort: The plan that was run, if it differs from the one of that name.

    Returns:
        The keys `versions`, `seed`, `device`, `model`, `data` and `plan` of docs/comparing.md.
    """
    effort = effort or EFFORTS[effort_name]
    surrogates = context.model.surrogates
    stages = [stage for stage in effort.plan if surrogates and stage.condition(context, surrogates[0])]
    return {
        "versions": collect_versions(),
        "seed": context.seed,
        "device": describe_device(context.model.device),
        "model": _describe_model(context.model),
        "data": describe_data(context.data, is_private=is_private_model(context.model.user_module)),
        "plan": {
            "effort": effort_name,
            "surrogates": [surrogate.name for surrogate in surrogates],
            "queries": effort.query_count,
            "stages": [
                {"name": stage.name, "steps": stage.step_count, "runs": stage.copy_count, "rounds": stage.max_rounds}
                for stage in stages
            ],
        },
    }


def is_private_model(model: nn.Module) -> bool:
    """Return whether `model`, or any module inside it, was trained with differential privacy."""
    return any(getattr(module, "is_private", False) for module in model.modules())


def describe_data(data: Data, *, is_private: bool) -> dict[str, Any]:
    """Return the size of `data` and, unless a model `is_private`, its source, hash and indices in the source.

    A private model can't recognize its training images, so `data` may be those. A hash would then confirm a guess of
    their content, and the indices would show their number.
    """
    description: dict[str, Any] = {"images": len(data), "shape": list(data.shape)}
    if is_private:
        return description | {"source": None, "sha256": None, "indices": None}
    indices = data.get_source_indices().tolist()
    return description | {"source": data.source, "sha256": data.compute_fingerprint(), "indices": indices}


def describe_device(device: torch.device) -> str:
    """Return the name of `device`, with the model of a GPU or the architecture and thread count of a CPU."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({platform.machine()}, threads: {torch.get_num_threads()})"


def _describe_model(model: AttackedModel) -> dict[str, Any]:
    digest = hashlib.sha256()
    tensors = [*model.module.parameters(), *model.module.buffers()]
    for tensor in tensors:
        values = tensor.detach().cpu()
        if values.is_quantized or type(values) is not torch.Tensor:  # a subclass holds quantized weights, as torchao's
            values = values.dequantize()
        digest.update(values.to_dense().contiguous().flatten().view(torch.uint8).numpy().data)
    return {
        "class": type(model.user_module).__name__,
        "parameters": sum(parameter.numel() for parameter in model.module.parameters()),
        "sha256": digest.hexdigest() if tensors else None,
        "strategy": model.ensemble and model.ensemble.strategy,
        "members": [member.name for member in model.ensemble.members] if model.ensemble else [],
        "detectors": [type(detector).__name__ for detector in model.detectors],
    }
