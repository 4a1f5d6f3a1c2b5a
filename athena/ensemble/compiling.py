"""`compile_model`: a snapshot of a classifier, prepared once for fast prediction."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from athena.classifiers import Classifier, SingleModelClassifier, as_classifier
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, get_model_device, has_bfloat16, use_precision
from athena.core.inputs import as_pixels, to_float
from athena.core.models import use_eval_mode
from athena.ensemble import onnx_runtime
from athena.ensemble.compiled import CompiledEnsemble, has_binary_votes
from athena.ensemble.ensemble import Ensemble
from athena.ensemble.frozen import FrozenNetwork, are_logits_close, freeze_members
from athena.ensemble.member import Member
from athena.ensemble.overrides import is_overridden, is_unmodified

_PREDICTION_METHOD_PREFIXES = ("forward", "predict", "member_logits", "compute_", "apply_")
_MAX_SAMPLE_PIXELS = 2**14
_ERROR_SAFETY_FACTOR = 2
_MAX_LOW_PRECISION_ERROR = 0.2
_MIN_LOW_PRECISION_SPEEDUP = 1.3


def compile_model(model: nn.Module, sample_images: object = None) -> Classifier:
    """Return a snapshot of `model` that has the same prediction methods and labels, and predicts faster.

    Networks are copied, with batch norms folded and weights in channels-last layout. On a CPU they run in ONNX Runtime
    if that is installed and faster; on CUDA they run as graphs on concurrent streams. A vote runs its cheapest members
    first, stops once it is decided, and has a low-precision first pass where the hardware has one. Each step is checked
    against the original, and a network or model that doesn't match is used as it is. Preparation takes a few seconds.

    Args:
        model: Any classifier or module, on the device that it will run on. It is not modified. After changing its
            weights, compile it again.
        sample_images: A few typical images, for the checks and timings. The default is noise of `model.shape`.

    Returns:
        A classifier whose scores are differentiable with respect to the images, but not to the weights.

    Raises:
        AthenaError: If `model` is not a module or fails on the images, or has no shape and no `sample_images`.
    """
    classifier = cast(nn.Module, as_classifier(model))
    with torch.inference_mode(False), torch.no_grad(), seeds.seeded(0, "compile"):
        images = get_sample_images(classifier, sample_images)
        images = images[: max(2, min(16, _MAX_SAMPLE_PIXELS // images.shape[2:].numel()))]
        with use_precision(images.device, use_bfloat16=False):
            return cast(Classifier, _compile_module(classifier, images))


def get_sample_images(classifier: Any, sample_images: object) -> Tensor:
    """Return 2 to 64 validated images on the device of `classifier`: `sample_images`, or else smoothed noise.

    Raises:
        AthenaError: If `sample_images` is empty or invalid, or is None and `classifier` has no shape.
    """
    if sample_images is not None:
        images = to_float(as_pixels(sample_images, shape=classifier.shape)[:64]).detach()
        if not len(images):
            raise AthenaError("sample_images is empty. Pass at least one image.")
    elif classifier.shape is not None:
        noise = seeds.draw_uniform(torch.empty(0), 64, *classifier.shape)
        images = (nn.functional.avg_pool2d(noise, 3, 1, 1, count_include_pad=False) * 3 - 1).clamp(0, 1)
    else:
        raise AthenaError("The model has no input shape. Pass sample_images, or give the model a shape.")
    images = images.to(get_model_device(classifier, images.device))
    return images.repeat(2, 1, 1, 1) if len(images) == 1 else images


def is_plain(model: nn.Module, base_class: type) -> bool:
    """Return whether `model` is an instance of `base_class` with no hook, and with that class's prediction methods."""
    method_names = [name for name in vars(base_class) if name.startswith(_PREDICTION_METHOD_PREFIXES)]
    is_instance = isinstance(model, base_class) and is_unmodified(model, type(model))
    return is_instance and not is_overridden(model, base_class, *method_names)


def _compile_module(module: nn.Module, images: Tensor) -> nn.Module:
    if isinstance(module, CompiledEnsemble):
        return module
    if is_plain(module, Ensemble):
        return _compile_ensemble(cast(Ensemble, module), images)
    if is_plain(module, SingleModelClassifier):
        return _compile_single_model(cast(SingleModelClassifier, module), images)
    return _compile_parts(module, images)


def _compile_ensemble(ensemble: Ensemble, images: Tensor) -> CompiledEnsemble:
    ensemble.member_logits(images)  # raises for members that fail on the images or differ in their classes
    compiled = CompiledEnsemble(ensemble, _compile_members(ensemble.members, images))
    with use_eval_mode(compiled):
        costs = _measure_member_costs(compiled.members, images)
        weights = ensemble.weights.tolist()
        compiled.member_order.sort(key=lambda index: -weights[index] / costs[index])
        is_frozen = all(isinstance(member.network, FrozenNetwork) for member in compiled.members)
        if is_frozen and has_binary_votes(ensemble) and not ensemble.detectors and has_bfloat16(images.device):
            compiled.low_precision_error = _calibrate_low_precision(compiled, images)
    return compiled


def _compile_single_model(classifier: SingleModelClassifier, images: Tensor) -> nn.Module:
    (member,) = _compile_members([Member("clean", classifier)], images)
    if member.network is classifier:
        return classifier
    options: dict[str, Any] = {name: getattr(classifier, name) for name in ("shape", "classes", "reject_class")}
    return SingleModelClassifier(_SingleMemberLogits(Ensemble([member])), **options)


def _compile_parts(module: nn.Module, images: Tensor) -> nn.Module:
    """Return a copy of a classifier with methods of its own, in which the members and models are compiled."""
    with suppress(Exception):  # those methods may use their parts in any way, and fail on the replacements
        parts = list(_find_parts(module))
        members = [part for part in parts if isinstance(part, Member)]
        replacements: dict[int, Any] = dict(zip(map(id, members), _compile_members(members, images), strict=True))
        replacements |= {id(part): _compile_module(part, images) for part in parts if not isinstance(part, Member)}
        if any(replacements[id(part)] is not part for part in parts):
            compiled = copy.deepcopy(module, replacements)
            if are_logits_close(_compute_seeded_scores(compiled, images), _compute_seeded_scores(module, images)):
                return compiled
    return module


def _find_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members and classifiers within `module`."""
    for child in module.children():
        if isinstance(child, Member | Ensemble | SingleModelClassifier):
            yield child
        else:
            yield from _find_parts(child)


def _compute_seeded_scores(module: nn.Module, images: Tensor) -> Tensor:
    with use_eval_mode(module):
        module(images[:2])  # a first call probes the networks, which may draw seeds
        with seeds.seeded(0, "check"):
            return module(images[:2])


def _compile_members(members: Sequence[Member], images: Tensor) -> list[Member]:
    frozen_members = freeze_members(members, images)
    networks_by_architecture: dict[Hashable, list[FrozenNetwork]] = defaultdict(list)
    new_networks = [
        new.network for new, old in zip(frozen_members, members, strict=True) if new.network is not old.network
    ]
    for network in dict.fromkeys(new_networks) if images.is_cpu else ():
        assert isinstance(network, FrozenNetwork)
        networks_by_architecture[onnx_runtime.describe_architecture(network.network)].append(network)
    for networks in networks_by_architecture.values():
        with suppress(Exception):  # ONNX Runtime is optional, and lacks some operators and all Python control flow
            _attach_sessions(networks, images)
    return frozen_members


def _attach_sessions(networks: Sequence[FrozenNetwork], images: Tensor) -> None:
    """Give `networks`, which share an architecture, sessions that match them, unless those are slower."""
    onnx_runtime.require_runtime()
    graph = onnx_runtime.convert_to_onnx(onnx_runtime.export_program(networks[0], images), ["logits"], optimize=False)
    for network in networks:
        session = onnx_runtime.build_session_function(graph, network)
        if network is networks[0] and _measure_seconds(session, images) > _measure_seconds(network, images):
            return
        if all(are_logits_close(session(batch), network(batch)) for batch in (images, images[:1])):
            network.session = session
            network.session_shape = images.shape[1:]


def _calibrate_low_precision(compiled: CompiledEnsemble, images: Tensor) -> float | None:
    """Return the relative error to allow for in a low-precision pass, or None if such a pass doesn't pay."""
    indices = [index for index, member in enumerate(compiled.members) if not member.transform.is_randomized]
    if not indices:
        return None
    run_low_precision = partial(compiled.compute_low_precision_logits, indices)
    try:
        logits = compiled.compute_member_logits(images)[indices]
        errors = run_low_precision(images) - logits
    except AthenaError:  # a network doesn't support autocast
        return None
    relative_error = _ERROR_SAFETY_FACTOR * float(((errors.amax(2) - errors.amin(2)) / logits.abs().amax(2)).max())
    if images.is_cpu:
        batch = images.repeat(4, 1, 1, 1)[: compute_batch_size("network", images)]
        float32_seconds = _measure_seconds(compiled.compute_member_logits, batch)
        if _MIN_LOW_PRECISION_SPEEDUP * _measure_seconds(run_low_precision, batch) > float32_seconds:
            return None
    return relative_error if relative_error < _MAX_LOW_PRECISION_ERROR else None


def _measure_member_costs(members: Sequence[Member], images: Tensor) -> list[float]:
    """Return each member's seconds for `images`. Networks of one architecture count as equal, which removes noise."""
    seconds_by_architecture: dict[Hashable, float] = {}
    costs = []
    for member in members:
        if not (is_unmodified(member, Member) and isinstance(member.network, FrozenNetwork)):
            costs.append(_measure_seconds(member, images))
            continue
        architecture = onnx_runtime.describe_architecture(member.network.network)
        if architecture not in seconds_by_architecture:
            seconds_by_architecture[architecture] = _measure_seconds(member.network, images)
        costs.append(seconds_by_architecture[architecture] + _measure_seconds(member.transform.run, images))
    return costs


def _measure_seconds(function: Callable[[Tensor], Tensor], images: Tensor) -> float:
    """Return the shortest duration of three calls of `function` on `images`."""
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        function(images).cpu()  # the copy waits for an accelerator
        durations.append(time.perf_counter() - start_time)
    return min(durations)


class _SingleMemberLogits(nn.Module):
    """The logits of the only member of `ensemble`, run as in a `CompiledEnsemble`."""

    returns_logits = True

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__()
        self.ensemble = CompiledEnsemble(ensemble, ensemble.members)
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return self.ensemble.compute_member_logits(images)[0]

    def get_surrogates(self) -> dict[str, nn.Module]:
        return cast(FrozenNetwork, self.ensemble.members[0].network).get_surrogates()
