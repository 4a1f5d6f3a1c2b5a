"""The ways to get a gradient from a classifier, and the probes that find which of them work."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from athena.attacks.bpda import BPDAMode, InnerGradientCall
from athena.attacks.criterion import Criterion
from athena.attacks.losses import Aggregation
from athena.attacks.projected_gradient import as_gradient_input
from athena.core import seeds
from athena.core.geometry import normalize_l2
from athena.core.hardware import compute_backward_memory_limit, compute_batch_size, has_bfloat16, use_precision
from athena.core.models import enable_gradients
from athena.strategies import get_strategy
from athena.transforms.ops.gradients import attach_custom_gradient

OWN_GRADIENT = "own gradient"
ESTIMATED_GRADIENT = "estimated gradient"
INNER_NETWORK = "inner network"
_BPDA = "BPDA"
_BYPASS = "preprocessing bypassed"

ImageFunction = Callable[[Tensor], Tensor]


class Branch(NamedTuple):
    """One member of a classifier: its transformation, and its network from images to logits [N,K]."""

    transform: ImageFunction
    network: ImageFunction


@dataclass(frozen=True)
class Surrogate:
    """A differentiable function that approximates a classifier, or the classifier itself.

    Attributes:
        name: How the gradient is obtained.
        function: Maps images [N,C,H,W] to member logits [M,N,K].
        aggregation: How those logits become a decision.
        batch_size: The number of images that fit one backward pass.
        use_bfloat16: Whether a probe found that bfloat16 gives the float32 gradient.
    """

    name: str
    function: ImageFunction
    aggregation: Aggregation
    batch_size: int = 1
    use_bfloat16: bool = False

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return finite member logits [M,N,K] for a validated batch."""
        with use_precision(images.device, use_bfloat16=self.use_bfloat16):
            return self.function(images).nan_to_num(0, 1e30, -1e30)


class _Probe(NamedTuple):
    surrogate: Surrogate
    gradient: Tensor
    is_finite: bool


def find_surrogates(
    own: Surrogate, alternatives: Sequence[Surrogate], branches: Sequence[Branch], sample: Tensor
) -> list[Surrogate]:
    """Return the surrogates that give a gradient and differ from each other, the most effective first.

    Args:
        own: The classifier's own forward pass.
        alternatives: The surrogates that the classifier offers.
        branches: The classifier's members, to apply BPDA to.
        sample: A few typical images [N,C,H,W].

    Returns:
        The surrogates. The list is empty if nothing gives a gradient.
    """
    with seeds.seeded(0, "probe"), torch.no_grad():
        # Half of the images stay exact, because a gradient may be NaN only on a flat region.
        noise = seeds.draw_uniform(sample, low=-0.02, high=0.02)
        noise[1::2] = 0
        sample = (sample + noise).clamp(0, 1)
        logits = own.compute_logits(sample)
        criterion = Criterion(get_strategy("mean_probability").decide(logits, own.aggregation.weights))
    candidates = [own, *alternatives]
    candidates += _build_bpda_surrogates(own, branches, sample, criterion.labels, logits.shape[2])
    probes = [probe for candidate in candidates if (probe := _probe_gradient(candidate, sample, criterion))]
    distinct_probes: list[_Probe] = []
    for probe in [probe for probe in probes if probe.is_finite] or probes:
        is_duplicate = any(_are_aligned(probe.gradient, other.gradient, 0.99) for other in distinct_probes)
        if probe.surrogate.name == INNER_NETWORK or not is_duplicate:
            distinct_probes.append(probe)

    @torch.no_grad()
    def compute_effectiveness(probe: _Probe) -> float:
        if probe.surrogate.name == INNER_NETWORK:
            return torch.inf
        perturbed = (sample + 0.03 * probe.gradient.sign()).clamp(0, 1)
        return float(_compute_total_margin(candidates[-1], perturbed, criterion))

    if len(distinct_probes) > 1:
        distinct_probes.sort(key=compute_effectiveness, reverse=True)
    return [_enable_bfloat16(probe, sample, criterion) for probe in distinct_probes]


def build_estimated_surrogate(own: Surrogate, query_logits: ImageFunction, sample: Tensor) -> Surrogate:
    """Return the surrogate whose gradient comes from `query_logits`, with each value moved by one 8-bit level in turn.

    Fewer, random probes would be cheaper, but their noise overstates robust accuracy by several percentage points.
    """
    value_count = sample[0].numel()
    batch_size = compute_batch_size("network", sample)

    def compute_logits(images: Tensor) -> Tensor:
        center_logits = query_logits(images.detach())

        def compute_gradient(logit_gradient: Tensor) -> Tensor:
            values = images.detach().flatten(1)
            offsets = torch.where(values < 0.5, 1 / 255, -1 / 255)
            differences = []
            for indices in torch.arange(value_count, device=values.device).split(max(1, batch_size // len(values))):
                queries = values + offsets * functional.one_hot(indices, value_count)[:, None]
                logits = query_logits(queries.view(-1, *images.shape[1:])).unflatten(1, (len(indices), -1))
                differences.append(((logits - center_logits[:, None]) * logit_gradient[:, None]).sum((0, 3)))
            return (torch.cat(differences).T / offsets).reshape(images.shape)

        return attach_custom_gradient(compute_gradient, images, exact=center_logits)

    return replace(own, name=ESTIMATED_GRADIENT, function=compute_logits, batch_size=batch_size)


def compute_logit_scales(logits: Tensor) -> Tensor:
    """Return each member's typical spread [M,1,1] of `logits` [M,N,K] over the classes."""
    return logits.detach().clamp(-1e15, 1e15).std(2).median(1).values.clamp_min(1e-20).view(-1, 1, 1)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an error that caused it, is a failed allocation on any device."""
    if error is None:
        return False
    is_allocation = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
    return is_allocation or is_out_of_memory(error.__cause__)


def _is_device_error(error: BaseException | None) -> bool:
    """Return whether `error` is a failure of the device or a missing kernel, and not a missing derivative."""
    if error is None:
        return False
    is_missing_kernel = isinstance(error, NotImplementedError) and not any(
        text in str(error) for text in ("derivative", "backward function", "backward or vjp")
    )
    is_failure = is_missing_kernel or isinstance(error, torch.AcceleratorError) or is_out_of_memory(error)
    return is_failure or _is_device_error(error.__cause__)


def _build_bpda_surrogates(
    own: Surrogate, branches: Sequence[Branch], sample: Tensor, predictions: Tensor, class_count: int
) -> Iterator[Surrogate]:
    for name in (_BPDA, _BYPASS):
        try:
            with enable_gradients(), seeds.seeded(0, "probe"):
                surrogate = _build_bpda_surrogate(name, own, branches, sample, predictions, class_count)
        except Exception as error:
            # BPDA runs the user's code in a way that it was not written for. The other surrogates remain.
            if is_out_of_memory(error):
                raise
        else:
            yield surrogate
            if surrogate.name == INNER_NETWORK:
                return


def _build_bpda_surrogate(
    name: str, own: Surrogate, branches: Sequence[Branch], sample: Tensor, predictions: Tensor, class_count: int
) -> Surrogate:
    """The classifier layers inside a single network become voters. In an ensemble, each member's are averaged."""
    names = [name]

    def collect_logits(branch: Branch, images: Tensor) -> Tensor:
        transformed = branch.transform(images)
        mode = BPDAMode(transformed, class_count, bypass_preprocessing=name == _BYPASS)
        try:
            with mode:
                output = branch.network(transformed.clone())
        except InnerGradientCall:
            names[0] = INNER_NETWORK
            return mode.logits[0][None]
        return torch.stack(mode.logits or [output])

    def find_classifier_layers(branch: Branch) -> Tensor:
        """A hidden layer that happens to be K wide does not agree with the predictions."""
        agreement = (collect_logits(branch, sample).argmax(2) == predictions).float().mean(1)
        return agreement >= 0.5 * agreement.max()

    def compute_logits(layer_masks: list[Tensor], images: Tensor) -> Tensor:
        member_logits = []
        for branch, layer_mask in zip(branches, layer_masks, strict=True):
            logits = collect_logits(branch, images)
            # A randomized network may take another path, with other layers, on each call.
            is_same_path = len(logits) == len(layer_mask)
            member_logits.append(
                (logits if is_same_path else logits.mean(0).expand(len(layer_mask), -1, -1))[layer_mask]
            )
        return member_logits[0] if len(branches) == 1 else torch.stack([logits.mean(0) for logits in member_logits])

    function = partial(compute_logits, [find_classifier_layers(branch) for branch in branches])
    logits = function(sample)
    aggregation = replace(own.aggregation, scales=compute_logit_scales(logits))
    if len(logits) != len(branches):
        equal_weights = logits.new_full((len(logits),), 1 / len(logits))
        aggregation = replace(aggregation, strategy=get_strategy("majority"), weights=equal_weights)
    return Surrogate(names[0], function, aggregation)


def _probe_gradient(surrogate: Surrogate, sample: Tensor, criterion: Criterion) -> _Probe | None:
    """Return the surrogate's gradient on `sample`, with its batch size set, or None if it has no gradient."""
    saved_bytes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.ndim and len(tensor) % len(sample) == 0 and not isinstance(tensor, torch.nn.Parameter):
            saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    try:
        with enable_gradients():
            images = as_gradient_input(sample)
            with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
                total_margin = _compute_total_margin(surrogate, images, criterion)
            (gradient,) = torch.autograd.grad(total_margin, images)
    except Exception as error:
        if _is_device_error(error):
            raise
        return None
    finite_gradient = gradient.nan_to_num(0, 0, 0)
    if not finite_gradient.any():
        return None
    # BPDA approximations of transformations keep a few copies of each member's input outside the graph.
    sample_bytes = sum(saved_bytes.values()) + 4 * sample.nbytes * len(surrogate.aggregation.weights)
    batch_size = max(
        1,
        min(
            compute_backward_memory_limit(sample.device) * len(sample) // sample_bytes,
            compute_batch_size("network", sample),
        ),
    )
    return _Probe(replace(surrogate, batch_size=batch_size), finite_gradient, bool(gradient.isfinite().all()))


def _enable_bfloat16(probe: _Probe, sample: Tensor, criterion: Criterion) -> Surrogate:
    if not has_bfloat16(sample.device):
        return probe.surrogate
    surrogate = replace(probe.surrogate, use_bfloat16=True)
    bfloat16_probe = _probe_gradient(surrogate, sample, criterion)
    is_accurate = bfloat16_probe is not None and _are_aligned(probe.gradient, bfloat16_probe.gradient, 0.9)
    return surrogate if is_accurate else probe.surrogate


def _compute_total_margin(surrogate: Surrogate, images: Tensor, criterion: Criterion) -> Tensor:
    with seeds.seeded(0, "probe"):
        scaled_logits = surrogate.compute_logits(images) / surrogate.aggregation.scales
    return criterion.compute_margin(scaled_logits, soft=True).sum()


def _are_aligned(first: Tensor, second: Tensor, min_cosine: float) -> bool:
    first = normalize_l2(first)
    second = normalize_l2(second)
    return bool((first * second).sum() >= min_cosine * max(first.square().sum(), second.square().sum()))
