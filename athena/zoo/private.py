"""Differentially private SGD (Abadi et al. 2016). Opacus computes the per-sample gradients and does the accounting."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from athena.core import seeds
from athena.core.errors import AthenaError, import_optional_dependency
from athena.core.image_io import Shape
from athena.core.models import LogitReader, enable_gradients
from athena.zoo.assumptions import require_small_delta
from athena.zoo.recipe import PrivacySettings, TrainingSettings
from athena.zoo.secure_noise import add_gaussian_noise, draw_poisson_sample

_MAX_GRADIENT_VALUES = 2**22
# The accounted sensitivity is 1. The margin absorbs the float32 round-off of the norms and of the sum.
_CLIPPING_NORM = 0.999
_PROBE_BATCH_SIZES = (2, 3, 4, 5, 6, 7, 8, 9, 16, 33, 128)
_MIXING_ERROR = (
    "The network mixes, repeats or remembers images along the batch axis, so one image changes more than its own "
    "gradient, and the accounted epsilon would not hold. Every layer with parameters must receive exactly one row for "
    "each image, computed from that image alone."
)


def compute_noise_multiplier(
    privacy: PrivacySettings, training: TrainingSettings, sample_count: int, member_count: int
) -> float:
    """Compute the noise at which all members together spend the privacy budget.

    Args:
        privacy: The budget.
        training: The settings that determine the batch size and the number of steps.
        sample_count: The number of training images.
        member_count: The number of members. They train on the same data, so their steps compose.

    Returns:
        The standard deviation of the noise, as a multiple of the sensitivity.

    Raises:
        AthenaError: If `privacy.delta` is too large for `sample_count`, or no noise meets the budget.
    """
    require_small_delta(privacy.delta, sample_count)
    batch_size, epoch_count = training.compute_schedule(sample_count)
    step_count = member_count * epoch_count * (sample_count // batch_size)
    accounting = import_optional_dependency("opacus.accountants.utils", "privacy")
    try:
        with warnings.catch_warnings(action="ignore"):  # about the trial values of its search
            return accounting.get_noise_multiplier(
                target_epsilon=privacy.epsilon,
                target_delta=privacy.delta,
                sample_rate=batch_size / sample_count,
                steps=step_count,
                accountant="prv",
            )
    except (ValueError, RuntimeError) as error:
        raise AthenaError(f"No noise meets epsilon {privacy.epsilon} over {step_count} steps: {error}") from error


def require_private_network(network: nn.Module, shape: Shape) -> None:
    """Check that one image influences `network` only through its own clipped gradient.

    The check is the experiment that defines sensitivity, on synthetic images: replace or add one sample, and compare
    the gradients of all the others.

    Args:
        network: A new network. It is not modified.
        shape: The images' (channels, height, width).

    Raises:
        AthenaError: If `network` has BatchNorm or saved buffers, which the noise does not cover, or mixes images.
    """
    network = deepcopy(network).train()
    if not _get_trainable_parameters(network):
        raise AthenaError("The network has no parameters with requires_grad=True.")
    validator = import_optional_dependency("opacus.validators", "privacy").ModuleValidator
    parameter_names = dict(network.named_parameters(remove_duplicate=False)).keys()
    if validator.validate(network) or network.state_dict().keys() - parameter_names:
        raise AthenaError(
            "Private training needs a network with no BatchNorm and no saved buffers. "
            "Use scatter-linear, mlp, or your own with GroupNorm."
        )
    with seeds.seeded(0, "sensitivity"), enable_gradients():
        for parameter in network.parameters():  # a layer that starts at zero would hide the layers before it
            parameter.data += 0.02 * torch.randn_like(parameter)
        initial_tensors = [tensor.clone() for tensor in (*network.parameters(), *network.buffers())]
        max_batch_size = max(2, _compute_chunk_size(network))
        with _record_sample_gradients(network):
            for batch_size in _PROBE_BATCH_SIZES:
                images = 0.2 + 0.4 * torch.rand(min(batch_size, max_batch_size), *shape)
                _require_independent_gradients(network, images, seeds.draw_seed())
    if not all(map(torch.equal, initial_tensors, (*network.parameters(), *network.buffers()))):
        raise AthenaError("The network's forward pass writes to its parameters or buffers, which bypasses the noise.")


@contextmanager
def use_private_gradients(
    network: nn.Module,
    compute_loss: Callable[[Tensor], Tensor],
    sample_count: int,
    batch_size: int,
    noise_multiplier: float,
) -> Iterator[Callable[[], None]]:
    """Provide the replacement for `loss.backward()` in private training.

    Args:
        network: The network to train, which `require_private_network` has accepted.
        compute_loss: Maps sample indices [N] to the mean loss of those samples.
        sample_count: The number of training samples.
        batch_size: The expected size of a Poisson sample.
        noise_multiplier: From `compute_noise_multiplier`.

    Yields:
        A function that draws a Poisson sample and sets each parameter's `grad` to its clipped, noisy mean gradient.
    """
    parameters = _get_trainable_parameters(network)
    parameter_sizes = [parameter.numel() for parameter in parameters]
    chunk_size = _compute_chunk_size(network)

    def compute_private_gradients() -> None:
        gradient_sum = torch.zeros(sum(parameter_sizes), dtype=torch.float64, device="cpu")
        sample_indices = torch.from_numpy(draw_poisson_sample(sample_count, batch_size))
        for indices in sample_indices.split(chunk_size) if len(sample_indices) else ():
            gradient_sum += _sum_clipped(_compute_sample_gradients(parameters, compute_loss(indices), len(indices)))
        noisy_mean = torch.from_numpy(add_gaussian_noise(gradient_sum.numpy(), noise_multiplier)) / batch_size
        for parameter, gradient in zip(parameters, noisy_mean.split(parameter_sizes), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))

    with _record_sample_gradients(network):
        yield compute_private_gradients


def _get_trainable_parameters(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _compute_chunk_size(network: nn.Module) -> int:
    """Return the number of samples in one pass through `network`, which bounds the memory of their gradients."""
    parameter_count = sum(parameter.numel() for parameter in _get_trainable_parameters(network))
    return math.ceil(_MAX_GRADIENT_VALUES / parameter_count)


@contextmanager
def _record_sample_gradients(network: nn.Module) -> Iterator[None]:
    """Attach the hooks by which a backward pass through `network` leaves a `grad_sample` on each parameter."""
    hooked_network = import_optional_dependency("opacus", "privacy").GradSampleModule(network)
    try:
        yield
    finally:
        hooked_network.to_standard_module()


def _compute_sample_gradients(parameters: list[nn.Parameter], mean_loss: Tensor, sample_count: int) -> list[Tensor]:
    """Return each sample's gradient of `mean_loss`, as one tensor [sample_count, size] for each of `parameters`."""
    with warnings.catch_warnings(action="ignore"):  # about hooks on a layer whose input has no gradient
        mean_loss.backward()
    gradients = []
    for parameter in parameters:
        sample_gradients = vars(parameter)["grad_sample"]
        if sample_gradients is None:
            raise AthenaError(
                f"A parameter of shape {tuple(parameter.shape)} has no per-sample gradient: its module is not called, "
                "or the output of a call is not used. Change the network, or set requires_grad=False."
            )
        if not isinstance(sample_gradients, Tensor) or len(sample_gradients) != sample_count:
            raise AthenaError(_MIXING_ERROR)
        gradients.append(sample_gradients.reshape(sample_count, -1))
        vars(parameter)["grad_sample"] = None
        parameter.grad = None
    return gradients


def _sum_clipped(sample_gradients: list[Tensor]) -> Tensor:
    """Return the flat sum, on the CPU, of the gradients after each sample's is clipped to `_CLIPPING_NORM`."""
    norms = torch.stack([gradients.norm(dim=1) for gradients in sample_gradients]).norm(dim=0)
    is_finite = norms.isfinite()
    if not is_finite.all():  # such a sample has no bounded influence, and a failed run would reveal it
        norms = norms[is_finite]
        sample_gradients = [gradients[is_finite] for gradients in sample_gradients]
    factors = _CLIPPING_NORM / norms.clamp_min(_CLIPPING_NORM)
    return torch.cat([factors @ gradients for gradients in sample_gradients]).cpu()


def _require_independent_gradients(network: nn.Module, images: Tensor, seed: int) -> None:
    """Raise `AthenaError` if, under `seed`, replacing or removing one of `images` changes another's gradient."""
    parameters = _get_trainable_parameters(network)

    def compute_gradients(batch: Tensor, draw_index: int = 0) -> Tensor:
        with seeds.seeded(seed, draw_index):
            logits = LogitReader()(network, batch)
            loss = functional.cross_entropy(logits, torch.arange(len(batch)) % logits.shape[1])
        return torch.cat(_compute_sample_gradients(parameters, loss, len(batch)), 1)

    def is_unchanged(actual: Tensor, expected: Tensor, tolerance: float = 1e-5) -> bool:
        return bool(((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1).clamp_min(1)).all())

    reference = compute_gradients(images)
    outlier = (images[:1] > 0.3).float()  # changes the minimum, the maximum and the mean of the batch
    for index in (0, len(images) - 1):
        is_other = torch.arange(len(images)) != index
        neighbor = images.index_copy(0, torch.tensor([index]), outlier)
        if not is_unchanged(compute_gradients(neighbor)[is_other], reference[is_other]):
            raise AthenaError(_MIXING_ERROR)
    # Dropout masks depend on the batch size, so only a deterministic network can be compared across sizes.
    is_deterministic = is_unchanged(compute_gradients(images, draw_index=1), reference)
    if is_deterministic and not is_unchanged(compute_gradients(images[:-1]), reference[:-1], tolerance=1e-3):
        raise AthenaError(_MIXING_ERROR)
