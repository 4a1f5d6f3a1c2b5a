"""From whatever a model returns to class scores [N,K], and from those to logits."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from athena.core.errors import AthenaError, format_list

OutputKey = int | str
OutputPath = tuple[OutputKey, ...]
"""The indices and names that lead from a model's return value to one array in it."""

_SCORE_NAMES = "logits", "logit", "scores", "probabilities", "probs"
_MIN_PROBABILITY = 1e-30


def list_outputs(output: Any) -> dict[OutputPath, Any]:
    """Return the arrays in `output`, which may be nested in tuples, lists, mappings and objects, by their paths."""
    children = get_children(output)
    if children is None:
        return {(): output}
    return {(key, *path): leaf for key, child in children.items() for path, leaf in list_outputs(child).items()}


def get_output(output: Any, path: OutputPath) -> Any:
    """Return the array at `path`, which is a key of `list_outputs(output)`."""
    for key in path:
        output = output[key] if isinstance(key, int) or isinstance(output, Mapping) else getattr(output, key)
    return output


def get_children(output: Any) -> Mapping[OutputKey, Any] | None:
    """Return the members of a container by index or name, or None for an array, which may be a list of rows."""
    if isinstance(output, Tensor):
        return None
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return output._asdict()
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if hasattr(output, "logits"):
        return {"logits": output.logits}
    if isinstance(output, tuple) or (isinstance(output, list) and not all(map(_is_row, output))):
        return dict(enumerate(output))
    return None


def _is_row(item: Any) -> bool:
    return getattr(item, "ndim", 0) < 2 and item is not None and not isinstance(item, Mapping)


def to_score_matrix(output: Any, images: Tensor) -> Tensor:
    """Return one output for `images` [N,...] as a tensor [N,K] on their device. K is 1 for one value per image.

    Raises:
        ValueError: If `output` is not numeric, or is not one vector or value for each image.
    """
    scores = output if isinstance(output, Tensor) else _convert_to_tensor(output)
    if not torch.compiler.is_compiling() and scores.is_inference():
        scores = scores.clone()
    image_count = images.shape[0]
    if scores.ndim != 2 or scores.shape[0] != image_count:
        has_batch_axis = scores.shape[:1] == (image_count,)
        class_axes = scores.shape[1:] if has_batch_axis else scores.shape
        is_squeezed = image_count == 1 and scores.ndim < 2
        if not (has_batch_axis or is_squeezed) or sum(size > 1 for size in class_axes) > 1:
            expected_shape = f"({image_count}, classes)"
            raise ValueError(f"it must return one score per class, shape {expected_shape}, not {tuple(scores.shape)}")
        scores = scores.reshape(image_count, -1)
    return scores if scores.device == images.device else scores.to(images.device)


def _convert_to_tensor(output: Any) -> Tensor:
    if isinstance(output, list) and output and isinstance(output[0], Tensor):
        return torch.stack(output)
    array = np.asarray(output)
    if array.dtype.kind in "OSU":
        raise ValueError(f"it returned a {type(output).__name__} with no tensor of logits in it")
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "biu" else np.float32, order="C"))


def list_score_outputs(output: Any, images: Tensor) -> dict[OutputPath, Tensor]:
    """Return those arrays in `output` that have the shape of class scores or labels for `images`, as tensors [N,K].

    Raises:
        ValueError: If there is none.
    """
    candidates = {}
    errors = []
    for path, leaf in list_outputs(output).items():
        try:
            candidates[path] = to_score_matrix(leaf, images)
        except ValueError as error:
            errors.append(error)
    if not candidates:
        raise errors[0] if errors else ValueError(f"it returned an empty {type(output).__name__}")
    return candidates


def choose_named_output(output: Any, key: OutputKey) -> OutputPath:
    """Return the path of the array in `output` that has the index or name `key`.

    Raises:
        AthenaError: If there is no such array.
    """
    children = get_children(output)
    keys = [0] if children is None else list(children)
    if key not in keys and isinstance(key, int) and -len(keys) <= key < len(keys):
        key = keys[key]
    if key not in keys:
        raise AthenaError(f"output={key!r} is none of the model's outputs, which are {format_list(map(repr, keys))}.")
    return () if children is None else (key,)


def narrow_score_outputs(candidates: dict[OutputPath, Tensor], class_count: int | None) -> dict[OutputPath, Tensor]:
    """Return the `candidates` that may be the class scores, by their dtypes, widths, names and values."""
    tests: list[Callable[[OutputPath, Tensor], bool]] = [
        lambda path, scores: scores.is_floating_point(),
        lambda path, scores: max(2, scores.shape[1]) == class_count,
        *(lambda path, scores, name=name: path[-1:] == (name,) for name in _SCORE_NAMES),
        lambda path, scores: not any(_is_derived(scores, other) for other in candidates.values()),
    ]
    for test in tests:
        if len(candidates) > 1:
            candidates = {path: scores for path, scores in candidates.items() if test(path, scores)} or candidates
    return candidates


def _is_derived(scores: Tensor, logits: Tensor) -> bool:
    """Whether `scores` are the probabilities, log-probabilities or top probability that follow from `logits`."""
    if scores.equal(logits.to(scores)):
        return False
    logits = logits.detach().float()
    probabilities = logits.softmax(1) if logits.shape[1] > 1 else logits.sigmoid()
    derived_values = probabilities, logits.log_softmax(1), probabilities.amax(1, keepdim=True)
    return any(value.shape == scores.shape and value.allclose(scores.float(), atol=1e-3) for value in derived_values)


def are_probabilities(scores: Tensor) -> bool:
    """Whether every row of `scores` [N,K] is a distribution, or for K = 1 a probability. Rows with NaN are ignored."""
    scores = scores.detach().float()
    totals = scores.sum(1)
    has_valid_total = totals <= 1 if scores.shape[1] == 1 else (totals - 1).abs() < 0.02
    return bool((((scores >= 0).all(1) & has_valid_total) | totals.isnan()).all() and not totals.isnan().all())


def convert_probabilities(scores: Tensor) -> Tensor:
    """Return the logits of probabilities [N,K], or [N,2] logits of the probabilities [N,1] of class 1."""
    scores = scores.float()
    if scores.shape[1] > 1:
        return scores.clamp_min(_MIN_PROBABILITY).log()
    scores = torch.cat([1 - scores, scores], 1)
    return scores.clamp_min(_MIN_PROBABILITY).log().masked_fill(scores < 0, torch.nan)


def convert_logits(scores: Tensor) -> Tensor:
    """Return logits [N,K] in float32, or [N,2] logits of the log-odds [N,1] of class 1."""
    scores = scores.float()
    return scores if scores.shape[1] > 1 else torch.cat([-scores, scores], 1) / 2


def convert_labels(labels: Tensor, class_count: int) -> Tensor:
    """Return logits [N,`class_count`] of `labels` [N,1], with NaN for a label that is out of range."""
    is_predicted = labels == torch.arange(class_count, device=labels.device)
    return convert_probabilities(is_predicted).masked_fill(~is_predicted.any(1, keepdim=True), torch.nan)
