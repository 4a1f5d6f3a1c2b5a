"""The one projected-gradient loop. A step has static shapes and never synchronizes with the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from athena.core.geometry import expand_per_image, normalize_gradient
from athena.core.models import enable_gradients
from athena.core.threat import FeasibleSet
from athena.transforms.ops.grids import blur_images, build_gaussian_kernel

_SHRINKING_FRACTION = 0.7


class LossOutput(NamedTuple):
    """A loss at a batch of images.

    Attributes:
        value: [N] values to maximize, comparable between the steps of a run.
        is_adversarial: [N] booleans. An adversarial iterate is preferred to any other, whatever its value.
        gradient: The ascent direction [N,C,H,W], or zeros if none was requested.
    """

    value: Tensor
    is_adversarial: Tensor
    gradient: Tensor


Loss = Callable[[Tensor, float, bool], LossOutput]
"""Takes images [N,C,H,W], the completed fraction of the run, and whether the gradient is needed."""


@dataclass(frozen=True)
class StepSchedule:
    """The step sizes and radii of a run.

    Attributes:
        step_count: The number of gradient steps.
        first_step: The first step size, as a fraction of the radius. It decays along a cosine to `last_step`.
        last_step: The last step size, as a fraction of the radius.
        momentum: The decay of the sum of normalized gradients.
        blurred_fraction: The initial fraction of the steps that follows a blurred gradient. Whole regions then move
            together, which avoids a poor local optimum that a black-box search beats by ten percentage points.
        initial_radius_scale: The run starts at this multiple of the radius, and shrinks to the radius over 70% of the
            steps. It then approaches from outside, and finds adversarial examples where the loss inside is flat.
    """

    step_count: int
    first_step: float = 1.0
    last_step: float = 0.05
    momentum: float = 0.5
    blurred_fraction: float = 0.0
    initial_radius_scale: float = 1.0

    def compute_step_size(self, step: int) -> float:
        """Return the size of step number `step`, as a fraction of that step's radius."""
        decay = (1 + math.cos(math.pi * step / max(1, self.step_count - 1))) / 2
        return self.last_step + (self.first_step - self.last_step) * decay

    def compute_radius_scale(self, step: int) -> float:
        """Return the multiple of the radius that bounds iterate number `step`."""
        return self.initial_radius_scale ** max(0.0, 1 - step / (_SHRINKING_FRACTION * self.step_count))


@dataclass(frozen=True)
class PGDResult:
    """The state of a run, from which `continue_pgd` can resume it.

    Attributes:
        images: The best feasible iterates [N,C,H,W], or the last ones if the run did not keep the best.
        value: Their loss values [N].
        is_adversarial: Whether the loss found them adversarial [N].
        zero_gradient_count: The number of steps [N] at which the gradient was zero.
        iterate: The current iterates [N,C,H,W].
        velocity: The momentum buffer [N,C,H,W].
    """

    images: Tensor
    value: Tensor
    is_adversarial: Tensor
    zero_gradient_count: Tensor
    iterate: Tensor
    velocity: Tensor

    @classmethod
    def from_start(cls, start: Tensor) -> Self:
        """Return the state before the first step from the feasible images `start` [N,C,H,W]."""
        zeros = start.new_zeros(len(start))
        return cls(start, zeros - torch.inf, zeros.bool(), zeros, start, torch.zeros_like(start))

    @classmethod
    def concatenate(cls, states: Sequence[Self]) -> Self:
        """Return one state for the images of all `states`."""
        return cls(*(torch.cat([getattr(state, field.name) for state in states]) for field in fields(cls)))

    def __getitem__(self, indices: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))


def run_pgd(
    loss: Loss, start: Tensor, feasible_set: FeasibleSet, schedule: StepSchedule, *, keep_best: bool = True
) -> PGDResult:
    """Maximize a loss by projected gradient ascent (Madry et al. 2018).

    Args:
        loss: The loss. `build_loss` makes one from a function of images.
        start: The feasible images [N,C,H,W] to start from.
        feasible_set: The constraint, from `Threat.build_feasible_set`.
        schedule: The step sizes and radii.
        keep_best: Whether to return each image's best iterate. Otherwise the last one is returned without being
            evaluated, which saves a forward pass.

    Returns:
        The final state. Its `images` are feasible.
    """
    steps = range(schedule.step_count + 1)
    return continue_pgd(loss, PGDResult.from_start(start), feasible_set, schedule, steps, keep_best=keep_best)


def continue_pgd(
    loss: Loss, state: PGDResult, feasible_set: FeasibleSet, schedule: StepSchedule, steps: range, *, keep_best: bool
) -> PGDResult:
    """Run a part of `run_pgd`, so that a caller can remove finished images between parts.

    Args:
        loss: As for `run_pgd`.
        state: The state before the first of `steps`.
        feasible_set: As for `run_pgd`.
        schedule: As for `run_pgd`.
        steps: The step numbers to run. The number `schedule.step_count` only evaluates the last iterate.
        keep_best: As for `run_pgd`.

    Returns:
        The state after the last of `steps`.
    """
    for step in steps:
        is_last = step == schedule.step_count
        if is_last and not keep_best:
            return replace(state, images=state.iterate)
        output = loss(state.iterate, step / schedule.step_count, not is_last)
        # The start is only a fallback: an attack that is given steps must use them, so that its images transfer.
        if step and schedule.compute_radius_scale(step) == 1:
            state = _keep_better_iterates(state, output, keep_best)
        if not is_last:
            gradient = output.gradient
            if step < schedule.blurred_fraction * schedule.step_count:
                sigma = max(gradient.shape[2:]) / 20
                gradient = blur_images(gradient, build_gaussian_kernel(sigma, math.ceil(2 * sigma)), "edge")
            radius_scale = schedule.compute_radius_scale(step + 1)
            step_set = feasible_set if radius_scale == 1 else feasible_set.scale(radius_scale)
            state = take_step(state, gradient, step_set, schedule.compute_step_size(step), schedule.momentum)
    return state


def take_step(
    state: PGDResult, gradient: Tensor, feasible_set: FeasibleSet, step_size: float | Tensor, momentum: float
) -> PGDResult:
    """Return `state` after one ascent step of `step_size` times the radius, projected onto `feasible_set`."""
    is_zero = ~gradient.flatten(1).any(1)
    # Every step has the same weight in the momentum (Dong et al. 2018).
    velocity = normalize_gradient(gradient, state.iterate) if momentum else gradient
    velocity = velocity.add(state.velocity, alpha=momentum)
    iterate = feasible_set.project(state.iterate + step_size * feasible_set.compute_step(velocity, state.iterate))
    return replace(state, iterate=iterate, velocity=velocity, zero_gradient_count=state.zero_gradient_count + is_zero)


def build_loss(compute_values: Callable[[Tensor], Tensor]) -> Loss:
    """Return the `Loss` that maximizes `compute_values`, a differentiable function from images [N,C,H,W] to [N]."""

    def loss(images: Tensor, progress: float, needs_gradient: bool) -> LossOutput:
        with enable_gradients(), torch.set_grad_enabled(needs_gradient):
            images = as_gradient_input(images, needs_gradient)
            values = compute_values(images)
            gradient = compute_input_gradient(values, images)
        return LossOutput(values.detach().float(), torch.zeros_like(values, dtype=torch.bool), gradient)

    return loss


def as_gradient_input(images: Tensor, needs_gradient: bool = True) -> Tensor:
    """Return a copy of `images` to differentiate, a negligible distance inside (0,1) if `needs_gradient`.

    A `clamp(0, 1)` inside a model has no gradient at its bounds, which would freeze every black or white pixel.
    """
    return images.detach().clamp(1e-7, 1 - 1e-7).requires_grad_() if needs_gradient else images.detach()


def compute_input_gradient(values: Tensor, images: Tensor, *, retain_graph: bool = False) -> Tensor:
    """Return the gradient [N,C,H,W] of `values` [N] at `images`, with zero where it is missing or not finite."""
    if not (values.requires_grad and images.requires_grad):
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(values.sum(), images, materialize_grads=True, retain_graph=retain_graph)
    return gradient.nan_to_num(0, 0, 0)


def _keep_better_iterates(state: PGDResult, output: LossOutput, keep_best: bool) -> PGDResult:
    if not keep_best:
        return replace(state, images=state.iterate, value=output.value, is_adversarial=output.is_adversarial)
    is_better = torch.where(
        output.is_adversarial == state.is_adversarial, output.value > state.value, output.is_adversarial
    )
    return replace(
        state,
        images=torch.where(expand_per_image(is_better), state.iterate, state.images),
        value=torch.where(is_better, output.value, state.value),
        is_adversarial=state.is_adversarial | output.is_adversarial,
    )
