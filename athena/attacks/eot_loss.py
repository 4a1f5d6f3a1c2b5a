"""A model's loss at a batch of images, as an expectation over its randomness (EOT; Athalye et al. 2018)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from athena.attacks.attacked_model import AttackedModel
from athena.attacks.criterion import Criterion
from athena.attacks.losses import LogitLoss, LossTerms, compute_adaptive_loss, compute_agreement_loss
from athena.attacks.projected_gradient import (
    LossOutput,
    PGDResult,
    StepSchedule,
    as_gradient_input,
    compute_input_gradient,
    continue_pgd,
)
from athena.attacks.surrogates import Surrogate, is_out_of_memory
from athena.core import seeds
from athena.core.geometry import expand_per_image, normalize_l2
from athena.core.models import use_eval_mode
from athena.core.threat import FeasibleSet
from athena.ensemble.detectors import TIE_BREAK, DisagreementDetector


@dataclass(frozen=True)
class EOTLoss:
    """A `Loss` for `run_pgd`. Memory grows neither with the number of images nor with the number of samples.

    Attributes:
        model: The attacked model.
        surrogate: The function that is differentiated.
        criterion: The goal for each image.
        logit_loss: The loss on the member logits.
        sample_count: The number of noise samples that each gradient averages, where there is noise.
        augment: A random differentiable function that the images must survive.
        smoothing: The standard deviation [N,1,1,1] of Gaussian noise at which the gradient is taken. It smooths a
            discontinuous or locally flat loss. The value is still that of the images themselves.
    """

    model: AttackedModel
    surrogate: Surrogate
    criterion: Criterion
    logit_loss: LogitLoss = compute_adaptive_loss
    sample_count: int = 1
    augment: Callable[[Tensor], Tensor] | None = None
    smoothing: Tensor | None = None

    @property
    def is_stochastic(self) -> bool:
        """Whether values are noisy, so that the best iterate would be mostly luck."""
        return self.model.has_noise or self.augment is not None

    def __getitem__(self, indices: Tensor | slice) -> Self:
        smoothing = None if self.smoothing is None else self.smoothing[indices]
        return replace(self, criterion=self.criterion[indices], smoothing=smoothing)

    def __call__(self, images: Tensor, progress: float, needs_gradient: bool) -> LossOutput:
        batch_count = -(-len(images) // self.surrogate.batch_size)
        if batch_count <= 1:
            try:
                return self._average_samples(images, progress, needs_gradient)
            except Exception as error:
                if len(images) == 1 or not is_out_of_memory(error):
                    raise
        batch_size = -(-len(images) // max(2, batch_count))
        batches = [slice(start, start + batch_size) for start in range(0, len(images), batch_size)]
        outputs = [self[batch](images[batch], progress, needs_gradient) for batch in batches]
        return LossOutput(*map(torch.cat, zip(*outputs, strict=True)))

    def _average_samples(self, images: Tensor, progress: float, needs_gradient: bool) -> LossOutput:
        is_smoothed = self.smoothing is not None and needs_gradient
        sample_count = self.sample_count if self.is_stochastic or is_smoothed else 1
        self.model.gradient_count += sample_count * len(images) * needs_gradient
        value, is_adversarial, gradient = self._evaluate(images, progress, needs_gradient)
        for _ in range(sample_count - 1):
            output = self._evaluate(images, progress, needs_gradient)
            value = value + output.value
            is_adversarial = is_adversarial & output.is_adversarial
            gradient = gradient + output.gradient
        if not is_smoothed or self.is_stochastic:
            return LossOutput(value / sample_count, is_adversarial, gradient)
        if progress < 0.5:
            return LossOutput(torch.full_like(value, -torch.inf), torch.zeros_like(is_adversarial), gradient)
        return self._evaluate(images, progress, needs_gradient=False)._replace(gradient=gradient)

    def _evaluate(self, images: Tensor, progress: float, needs_gradient: bool) -> LossOutput:
        aggregation = self.surrogate.aggregation
        if self.smoothing is not None and needs_gradient:
            images = images.addcmul(seeds.draw_normal(images), self.smoothing).clamp_(0, 1)
        with torch.set_grad_enabled(needs_gradient):
            images = as_gradient_input(images, needs_gradient)
            inputs = images if self.augment is None else self.augment(images)
            logits = self.surrogate.compute_logits(inputs)
            terms = self.logit_loss(logits, aggregation, self.criterion, progress)
            if len(logits) == 1 or aggregation.strategy.is_randomized:
                is_member_wrong = self.criterion.is_adversarial(logits.argmax(2))
                is_adversarial = (is_member_wrong | (aggregation.weights[:, None] == 0)).all(0)
            else:
                predictions = aggregation.strategy.decide(logits.detach(), aggregation.weights)
                is_adversarial = self.criterion.is_adversarial(predictions)
            if not self.model.detectors:
                return LossOutput(terms.value.detach(), is_adversarial, compute_input_gradient(terms.loss, images))
            output = self._evade_detectors(images, inputs, logits, terms, progress)
        return output._replace(is_adversarial=output.is_adversarial & is_adversarial)

    def _evade_detectors(
        self, images: Tensor, inputs: Tensor, logits: Tensor, terms: LossTerms, progress: float
    ) -> LossOutput:
        """Return the joint loss, with `is_adversarial` set where every detector accepts the image.

        A detector's network has a scale of its own, so gradient directions are mixed instead of losses, and the goal
        that is not yet met dominates (after Bryniarski et al. 2022).
        """
        aggregation = self.surrogate.aggregation
        loss = terms.loss
        value = terms.value.detach()
        is_accepted = torch.ones_like(value, dtype=torch.bool)
        detector_direction = torch.zeros_like(images)
        penalty = torch.zeros_like(value)
        for detector in self.model.detectors:
            with use_eval_mode(detector):
                excess = detector.compute_scores(inputs, logits, aggregation.weights) - detector.threshold
            is_accepted &= excess <= 0
            if not isinstance(detector, DisagreementDetector):
                weight = expand_per_image(0.1 + 1.4 * torch.sigmoid(2 * excess.detach()))
                detector_direction -= weight * normalize_l2(compute_input_gradient(excess, images, retain_graph=True))
                penalty += excess.detach().clamp(0, 1e6)
            elif len(logits) > 1:
                agreement = compute_agreement_loss(
                    logits, aggregation, self.criterion, progress, detector.min_vote_fraction
                )
                # With just enough votes, the leading class's probability decides, and `excess` has its gradient.
                loss = agreement.loss + 0.3 * loss * (value < 0) - 4 / TIE_BREAK * excess * (agreement.value > 0)
                value = value.minimum(agreement.value)
        weight = expand_per_image(torch.where(value > 0, 0.4, 1.0))
        gradient = weight * normalize_l2(compute_input_gradient(loss, images)) + detector_direction
        return LossOutput(torch.where(penalty > 0, value.clamp_max(0) - penalty, value), is_accepted, gradient)


def run_until_adversarial(
    loss: EOTLoss, start: Tensor, feasible_set: FeasibleSet, schedule: StepSchedule, groups: Tensor | None = None
) -> PGDResult:
    """Run PGD, and every few steps remove the images that the real model is confirmed to misclassify.

    Args:
        loss: The loss.
        start: The images [N,C,H,W] to start from.
        feasible_set: The constraint.
        schedule: The step sizes and radii.
        groups: An index [N] that is equal for restarts of one image. The first success ends all of them.

    Returns:
        The final state, in which a confirmed success has the value +inf.
    """
    state = PGDResult.from_start(start)
    active_indices = torch.arange(len(start), device=start.device)
    groups = active_indices if groups is None else groups
    finished: list[tuple[Tensor, PGDResult]] = []
    # On an accelerator a smaller batch saves little, and every check waits for the device.
    check_interval = schedule.step_count + 1 if loss.is_stochastic else 3 if start.is_cpu else 25
    for first_step in range(0, schedule.step_count + 1, check_interval):
        steps = range(first_step, min(first_step + check_interval, schedule.step_count + 1))
        state = continue_pgd(loss, state, feasible_set, schedule, steps, keep_best=not loss.is_stochastic)
        if loss.is_stochastic or not len(candidates := state.is_adversarial.nonzero().flatten()):
            continue
        probabilities = loss.model.estimate_success_probability(state.images[candidates], loss.criterion[candidates])
        if not len(confirmed := candidates[probabilities == 1]):
            continue
        state = replace(state, value=state.value.index_fill(0, confirmed, torch.inf))
        is_finished = torch.isin(groups, groups[confirmed])
        finished.append((active_indices[is_finished], state[is_finished]))
        remaining = (~is_finished).nonzero().flatten()
        state = state[remaining]
        loss = loss[remaining]
        feasible_set = feasible_set[remaining]
        groups = groups[remaining]
        active_indices = active_indices[remaining]
        if not len(remaining):
            break
    indices, states = zip(*finished, (active_indices, state), strict=True)
    return PGDResult.concatenate(states)[torch.cat(indices).argsort()]


def adapt_to_model(model: AttackedModel, schedule: StepSchedule) -> StepSchedule:
    """Return a default `schedule` with the steps and the momentum that suit the model's detectors and noise."""
    if model.has_trained_detector:  # long steps look like noise, which is what a detector finds best
        schedule = replace(schedule, first_step=schedule.first_step / 4, last_step=schedule.last_step / 4)
    if model.has_trained_detector or model.has_noise:
        schedule = replace(schedule, momentum=max(schedule.momentum, 0.8))
    return schedule


def draw_start(model: AttackedModel, feasible_set: FeasibleSet) -> Tensor:
    """Return a random feasible start [N,C,H,W]. Against a trained detector it stays near the clean image."""
    start = feasible_set.get_random_start()
    return feasible_set.clean.lerp(start, 0.03) if model.has_trained_detector else start
