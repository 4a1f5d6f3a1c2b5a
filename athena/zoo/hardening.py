"""Adversarial training: a loss for the training loop that attacks each batch first."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.projected_gradient import StepSchedule, build_loss, run_pgd
from athena.core import seeds
from athena.core.errors import AthenaError
from athena.core.threat import Threat
from athena.ensemble import Member
from athena.transforms.ops.geometry import warp_images
from athena.zoo.recipe import HardeningSettings, SpatialThreat, parse_threat

_DEFAULT_STEP_COUNTS = {"pgd": 5, "trades": 5, "fast": 1}
_MAX_PERTURBATION_BYTES = 2**31

ComputeLogits = Callable[[Tensor], Tensor]


class AdversarialTrainingLoss:
    """The loss of a member on adversarial examples. With several threats, each one attacks an equal part of a batch.

    "pgd" follows Madry et al. (2018), and "trades" Zhang et al. (2019). "fast" starts from each image's perturbation
    of the previous epoch, so that one step in each epoch adds up to a long attack (Zheng et al. 2020).

    Args:
        settings: The threats, method and number of attack steps.
        member: The member, which is attacked through its transformation, in evaluation mode.
        sample_images: A few training images on the member's device.
        sample_count: The number of training images.
        is_augmented: Whether the images differ between epochs, in which case no perturbation is reused.

    Raises:
        AthenaError: If the member has no gradient with respect to its input.
    """

    def __init__(
        self,
        settings: HardeningSettings,
        member: Member,
        sample_images: Tensor,
        sample_count: int,
        *,
        is_augmented: bool,
    ) -> None:
        self._settings = settings
        self._member = member
        self._compute_attack_logits = find_differentiable_logits(member, sample_images)
        self._threats = [parse_threat(text) for text in settings.threats]
        self._step_count = settings.steps or _DEFAULT_STEP_COUNTS[settings.method]
        self._perturbations = None
        perturbation_bytes = 2 * sample_count * sample_images[0].numel()
        if settings.method == "fast" and not is_augmented and perturbation_bytes <= _MAX_PERTURBATION_BYTES:
            shape = (sample_count, *sample_images.shape[1:])
            self._perturbations = sample_images.new_full(shape, torch.nan, dtype=torch.float16)

    def __call__(self, images: Tensor, labels: Tensor, sample_indices: Tensor) -> Tensor:
        """Return the scalar loss of `images` [N,C,H,W] with `labels` [N], which are the training `sample_indices`."""
        threat_count = len(self._threats)
        if self._perturbations is not None and threat_count > 1:
            # Sorting gives most images the same threat in every epoch, and keeps the shapes static.
            order = (sample_indices % threat_count).argsort(stable=True)
            images = images[order]
            labels = labels[order]
            sample_indices = sample_indices[order]
        batches = zip(*(tensor.tensor_split(threat_count) for tensor in (images, labels, sample_indices)), strict=True)
        self._member.network.eval()
        adversarial = torch.cat(
            [
                self._attack(threat, *batch)
                for threat, batch in zip(self._threats, batches, strict=True)
                if len(batch[0])
            ]
        )
        self._member.network.train()
        if self._settings.method != "trades":
            return functional.cross_entropy(self._member(adversarial), labels)
        clean_logits, adversarial_logits = self._member(torch.cat([images, adversarial])).chunk(2)
        divergence = compute_kl_divergence(clean_logits, adversarial_logits).mean()
        return functional.cross_entropy(clean_logits, labels) + self._settings.beta * divergence

    def _attack(self, threat: Threat | SpatialThreat, clean: Tensor, labels: Tensor, sample_indices: Tensor) -> Tensor:
        if self._settings.method == "trades":
            with torch.no_grad():
                compute_objective = partial(compute_kl_divergence, self._compute_attack_logits(clean))
        else:
            compute_objective = partial(Criterion(labels).compute_margin, soft=True)

        def compute_values(images: Tensor) -> Tensor:
            return compute_objective(self._compute_attack_logits(images))

        if isinstance(threat, SpatialThreat):
            return _find_worst_pose(compute_values, clean, threat, self._step_count + 2)
        if self._perturbations is None:
            return run_training_attack(compute_values, clean, threat, self._step_count)
        feasible_set = threat.build_feasible_set(clean)
        previous = clean + self._perturbations[sample_indices]
        start = feasible_set.project(torch.where(previous.isnan(), feasible_set.get_random_start(), previous))
        step_size = max(0.3, 0.7 / self._step_count**0.5)
        schedule = StepSchedule(self._step_count, step_size, step_size, momentum=0)
        adversarial = run_pgd(build_loss(compute_values), start, feasible_set, schedule, keep_best=False).images
        self._perturbations[sample_indices] = (adversarial - clean).half()
        return adversarial


def run_training_attack(
    compute_values: Callable[[Tensor], Tensor], clean: Tensor, threat: Threat, step_count: int
) -> Tensor:
    """Return the last iterate [N,C,H,W] of a short PGD run from a random start.

    Args:
        compute_values: The differentiable objective [N] to maximize, as a function of images.
        clean: The images [N,C,H,W] in [0,1].
        threat: The constraint.
        step_count: The number of steps. Together they are 2.5 times as long as the radius.
    """
    feasible_set = threat.build_feasible_set(clean)
    step_size = min(1.0, 2.5 / step_count)
    schedule = StepSchedule(step_count, step_size, step_size, momentum=0)
    start = feasible_set.get_random_start()
    return run_pgd(build_loss(compute_values), start, feasible_set, schedule, keep_best=False).images


def compute_kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(softmax(`target_logits`) || softmax(`logits`)) for each of N samples, from logits [N,K]."""
    divergences = functional.kl_div(
        logits.log_softmax(1), target_logits.log_softmax(1), reduction="none", log_target=True
    )
    return divergences.sum(1)


def find_differentiable_logits(model: nn.Module, sample_images: Tensor) -> ComputeLogits:
    """Return `model` if it has an input gradient at `sample_images` [N,C,H,W], or else the logits of its surrogate.

    Raises:
        AthenaError: If no surrogate has a gradient either, so that training would see no adversarial examples.
    """
    model.eval()
    output = build_loss(lambda images: model(images).log_softmax(1)[:, 0])(sample_images, 0, True)
    is_constant = output.value.min() == output.value.max()  # as before training, if the output layer starts at zero
    if is_constant or output.gradient.any():
        return model
    attacked_model = AttackedModel(model, sample_images)
    if not attacked_model.surrogates:
        raise AthenaError("Adversarial training needs a network with a nonzero gradient with respect to its input.")
    return lambda images: attacked_model.surrogate.compute_logits(images).mean(0)


@torch.no_grad()
def _find_worst_pose(
    compute_values: Callable[[Tensor], Tensor], clean: Tensor, threat: SpatialThreat, pose_count: int
) -> Tensor:
    """Return the worst of `pose_count` random poses, many of them at the limit (after Engstrom et al. 2019)."""
    image_count, _, height, width = clean.shape
    candidates = []
    for degrees, right, down in seeds.draw_uniform(clean, pose_count, 3, image_count, low=-1.5, high=1.5).clamp(-1, 1):
        offset = torch.stack([right / width, down / height], 1) * threat.pixels
        with torch.autocast(clean.device.type, enabled=False):
            candidates.append(warp_images(clean, degrees=degrees * threat.degrees, offset=offset))
    worst_indices = torch.stack([compute_values(images) for images in candidates]).argmax(0)
    return torch.stack(candidates)[worst_indices, torch.arange(image_count, device=clean.device)]
