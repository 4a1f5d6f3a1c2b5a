"""Calling users' models, whatever their calling convention, without changing them."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from athena.core import model_outputs, seeds
from athena.core.errors import AthenaError, format_list
from athena.core.model_outputs import OutputKey, OutputPath
from athena.core.model_state import StateGuard, use_eval_mode

__all__ = [
    "LogitReader",
    "enable_gradients",
    "ensure_finite_logits",
    "find_image_keyword",
    "get_signature",
    "promote_predicted_classes",
    "use_eval_mode",
]

_MODEL_ERRORS = RuntimeError, ValueError, AssertionError, IndexError
_MAX_TRIAL_BATCH_SIZE = 1024
_MAX_TRIAL_VALUE_COUNT = 2**24


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Record gradients in the block, also under the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def get_signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """Return the signature of `function`, or None if it has none, without evaluating its annotations."""
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):
        import annotationlib

        options["annotation_format"] = annotationlib.Format.STRING
    try:
        return inspect.signature(function, **options)
    except (TypeError, ValueError):
        return None


def find_image_keyword(function: Callable[..., Any]) -> str | None:
    """Return the keyword by which `function` must be given the images, or None if it takes them first by position."""
    signature = get_signature(function)
    parameters = list(signature.parameters.values()) if signature else []
    if any(item.name == "pixel_values" and item.kind != item.POSITIONAL_ONLY for item in parameters):
        return "pixel_values"
    if not parameters or parameters[0].kind < inspect.Parameter.KEYWORD_ONLY:
        return None
    parameter = next((item for item in parameters if item.default is item.empty), parameters[0])
    return "pixel_values" if parameters[0].kind == parameter.VAR_KEYWORD else parameter.name


@dataclass(frozen=True)
class _InputFormat:
    """What a network accepts. `batch_size` is None if any from `min_batch_size` up will do."""

    dtype: torch.dtype = torch.float32
    batch_size: int | None = None
    min_batch_size: int = 1


class LogitReader:
    """Gets float32 logits [N,K] from one network, and adapts to the network's conventions at the first call.

    The network may need another dtype, a fixed batch size or a keyword argument. It may return logits, probabilities,
    one value for two classes, or labels, as any array, alone or among other outputs. In evaluation mode its state is
    protected by a `StateGuard`. The first call is the probe: it sends two additional images if the output resembles
    probabilities or is ambiguous, and none otherwise. Later calls don't synchronize with the device.

    Athena's adapters declare what they know as attributes: `returns_logits` (it has a reader of its own, and is called
    directly), `fixed_batch_size`, and `feature_outputs` (the names of outputs that are not scores).

    Args:
        output: The index or name of the output that holds the class scores, or None to infer it.
        class_count: The number of classes if it is known. A network that returns labels needs it.
        default_output: The output to use if it can't be inferred, or None to raise an error then.

    Attributes:
        is_randomized: Whether the first call in evaluation mode drew from a global random generator.
        image_shape: The (channels, height, width) of the first call's images.
    """

    def __init__(
        self, *, output: OutputKey | None = None, class_count: int | None = None, default_output: int | None = None
    ) -> None:
        self.output = output
        self.class_count = class_count
        self.default_output = default_output
        self.is_randomized = False
        self.image_shape: Sequence[int] | None = None
        self._input_format = _InputFormat()
        self._keyword: str | None = None
        self._output_path: OutputPath | None = None
        self._convert_scores: Callable[[Tensor], Tensor] | None = None
        self._guard: StateGuard | None = None
        self._is_probed = False
        self._is_direct = False

    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        """Return the logits [N,K] of `network`, in its current mode, for `images` [N,C,H,W].

        Raises:
            AthenaError: If the network fails on `images`, or its class scores can't be identified.
        """
        if self._convert_scores is None or not (self._is_probed or network.training):
            return self._probe_network(network, images)
        return network(images) if self._is_direct else self._convert_scores(self._compute_scores(network, images))

    def copy_output_format(self) -> "LogitReader":
        """Return a reader for another network whose outputs have the form that this reader has found."""
        reader = LogitReader(output=self.output, class_count=self.class_count)
        reader._output_path = self._output_path
        reader._convert_scores = self._convert_scores
        return reader

    def _probe_network(self, network: nn.Module, images: Tensor) -> Tensor:
        if not len(images):
            return self._probe_network(network, images.new_zeros(1, *images.shape[1:]))[:0]
        self._is_direct = getattr(network, "returns_logits", False)
        self.image_shape = images.shape[1:]
        self._input_format = replace(self._input_format, batch_size=getattr(network, "fixed_batch_size", None))
        self._keyword = find_image_keyword(network.forward)
        if not (network.training or self._is_direct):
            self._guard = StateGuard(network)
        with seeds.detect_random_draws() as draws:
            scores = network(images) if self._is_direct else self._compute_scores(network, images)
        if self._convert_scores is None:
            self._convert_scores = self._choose_conversion(network, images, scores)
        if not network.training:
            self.is_randomized = draws.has_drawn
            self._is_probed = True
        return self._convert_scores(scores)

    def _choose_conversion(self, network: nn.Module, images: Tensor, scores: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function from the network's `scores` [N,K] for `images` to logits."""
        is_single_value = scores.shape[1] == 1
        if is_single_value and (not scores.is_floating_point() or (self.class_count or 0) > 2):
            class_count = 2 if scores.dtype == torch.bool else self.class_count
            if class_count is None:
                raise AthenaError("The model returns labels, so its classes must be given: classes=[...].")
            return partial(model_outputs.convert_labels, class_count=class_count)
        if self._is_direct or not model_outputs.are_probabilities(scores):
            return model_outputs.convert_logits
        # Logits can resemble probabilities by chance, so noise must confirm them.
        with torch.no_grad(), seeds.seeded(0, "probe"):
            noise = seeds.draw_uniform(images, 2, *images.shape[1:])
            try:  # one logit stays in [0,1] quite often, but not for an input that is far out of range
                noise_scores = self._compute_scores(network, (noise - 0.5) * 100 if is_single_value else noise)
            except AthenaError:
                noise_scores = self._compute_scores(network, noise)
        is_confirmed = model_outputs.are_probabilities(torch.cat([scores.detach(), noise_scores]))
        return model_outputs.convert_probabilities if is_confirmed else model_outputs.convert_logits

    def _compute_scores(self, network: nn.Module, images: Tensor) -> Tensor:
        """Return the raw scores [N,K]. If the network fails, look for an input format that it accepts."""
        if torch.compiler.is_exporting():  # a branch on the batch size would fix it in the graph
            return self._run_batch(network, images, self._input_format.dtype)
        errors: list[Exception] = []
        input_formats = None
        input_format: _InputFormat | None = self._input_format
        while input_format is not None:
            try:
                scores = self._run_batches(network, images, input_format)
            except torch.OutOfMemoryError:
                raise
            except _MODEL_ERRORS as error:
                errors.append(error)
                input_formats = input_formats or _propose_input_formats(input_format, network, images, errors)
                input_format = next(input_formats, None)
            else:
                self._input_format = input_format
                return scores
        # An error about the dtype only hides the cause.
        cause = next((error for error in errors if "type" not in str(error)), errors[0])
        raise AthenaError(f"The model failed on images of shape {tuple(images.shape)}: {cause}") from cause

    def _run_batches(self, network: nn.Module, images: Tensor, input_format: _InputFormat) -> Tensor:
        image_count = images.shape[0]
        if not image_count:
            return self._run_batches(network, images.new_zeros(1, *images.shape[1:]), input_format)[:0]
        batch_size = input_format.batch_size or max(image_count, input_format.min_batch_size)
        if batch_size == image_count:
            return self._run_batch(network, images, input_format.dtype)
        padding = images[-1:].expand(-image_count % batch_size, *images.shape[1:])
        batches = torch.cat([images, padding]).split(batch_size)
        return torch.cat([self._run_batch(network, batch, input_format.dtype) for batch in batches])[:image_count]

    def _run_batch(self, network: nn.Module, images: Tensor, dtype: torch.dtype) -> Tensor:
        output = self._call_network(network, images, dtype)
        if self._output_path is None:
            self._output_path = self._choose_output(network, images, dtype, output)
        return model_outputs.to_score_matrix(model_outputs.get_output(output, self._output_path), images)

    def _call_network(self, network: nn.Module, images: Tensor, dtype: torch.dtype) -> Any:
        inputs = images.to(dtype, copy=True)  # a network may write to its input
        call = partial(network, inputs) if self._keyword is None else partial(network, **{self._keyword: inputs})
        if self._guard is None or not self._guard.is_needed or network.training or torch.compiler.is_exporting():
            return call()
        with self._guard.protect_state():
            return call()

    def _choose_output(self, network: nn.Module, images: Tensor, dtype: torch.dtype, output: Any) -> OutputPath:
        """Return the path of the class scores in the network's `output` for `images`."""
        if self.output is not None:
            return model_outputs.choose_named_output(output, self.output)
        candidates = model_outputs.list_score_outputs(output, images)
        candidates = model_outputs.narrow_score_outputs(candidates, self.class_count)
        paths = list(candidates)
        if len(paths) > 1:
            feature_paths = self._find_feature_outputs(network, images, dtype)
            paths = [path for path in paths if path not in feature_paths] or paths
        if all(candidates[path].equal(candidates[paths[0]]) for path in paths[1:]):
            return paths[0]
        if self.default_output is not None:
            return model_outputs.choose_named_output(output, self.default_output)
        choices = format_list(f"{path[0]!r} with {candidates[path].shape[1]} columns" for path in paths)
        raise AthenaError(
            f"The model has several outputs that could be its class scores: {choices}. "
            "Choose one with load_model(model, output=...), or --logits-output on the command line."
        )

    def _find_feature_outputs(self, network: nn.Module, images: Tensor, dtype: torch.dtype) -> list[OutputPath]:
        """Return the paths of the outputs that are also the input of a linear layer, and therefore not logits."""
        if hasattr(network, "feature_outputs"):
            return [(name,) for name in network.feature_outputs]  # type: ignore[union-attr]
        with torch.no_grad(), seeds.seeded(0, "probe"), _LinearInputRecorder() as recorder:
            try:
                outputs = model_outputs.list_score_outputs(self._call_network(network, images[:2], dtype), images[:2])
            except _MODEL_ERRORS:  # its batch size is fixed
                outputs = model_outputs.list_score_outputs(self._call_network(network, images, dtype), images)
        return [path for path, scores in outputs.items() if any(scores.equal(x.to(scores)) for x in recorder.inputs)]


class _LinearInputRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (nn.functional.linear, torch.ops.aten.linear.default) and args:
            self.inputs.append(args[0])
        return func(*args, **(kwargs or {}))


def _propose_input_formats(
    current: _InputFormat, network: nn.Module, images: Tensor, errors: list[Exception]
) -> Iterator[_InputFormat]:
    """Yield alternatives to `current`: the dtypes of the weights, then the batch sizes that `errors` mention."""
    weights = chain(network.parameters(), network.buffers())
    dtypes = dict.fromkeys(
        [current.dtype, torch.float32, *(item.dtype for item in weights if item.is_floating_point())]
    )
    yield from (replace(current, dtype=dtype) for dtype in dtypes if dtype != current.dtype)
    if len(images) == 1 and current.batch_size is None:
        yield from (_InputFormat(dtype, min_batch_size=2) for dtype in dtypes)
    numbers = [int(number) for error in errors for number in re.findall(r"\d+", str(error))]
    max_size = min(_MAX_TRIAL_BATCH_SIZE, max(8, _MAX_TRIAL_VALUE_COUNT // images.shape[1:].numel()))
    sizes = [size for size in dict.fromkeys([1, *numbers]) if 0 < size <= max_size and size != len(images)]
    yield from (_InputFormat(dtype, size) for size in sizes[:4] for dtype in dtypes)


def ensure_finite_logits(logits: Tensor) -> Tensor:
    """Return `logits` with infinities, by which a model may mask a class, replaced by large finite values.

    Raises:
        AthenaError: If `logits` contains NaN.
    """
    if logits.detach().isfinite().all():
        return logits
    if logits.isnan().any():
        raise AthenaError(
            "The model returned NaN scores, or a label or probability that is out of range, so it has no prediction. "
            "Check its weights and its classes."
        )
    return logits.nan_to_num(posinf=1e30, neginf=-1e30)


def promote_predicted_classes(scores: Tensor, predictions: Tensor) -> Tensor:
    """Return `scores` [N,K], raised where needed so that their argmax is `predictions` [N], with the same gradient."""
    values = scores.detach()
    class_indices = predictions[:, None]
    best_other_scores = values.scatter(1, class_indices, -torch.inf).amax(1, keepdim=True)
    promoted_scores = values.gather(1, class_indices).maximum(best_other_scores + 1e-3)
    return values.scatter(1, class_indices, promoted_scores) + (scores - values)
