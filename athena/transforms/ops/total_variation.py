"""Total-variation denoising of each channel, with scikit-image's iterations and stopping rules.

Planes are flattened to [B,P], so that a neighbor is a fixed offset away. Vector fields are [B,2,P], vertical first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from athena.transforms.ops.bounds import Fraction, IterationCount, PositiveFloat
from athena.transforms.ops.execution import cache_constant, map_chunks
from athena.transforms.ops.gradients import attach_custom_gradient
from athena.transforms.ops.iteration import iterate_until_converged

_GAUSS_SEIDEL_TERM_COUNT = 6
_CONJUGATE_GRADIENT_ITERATIONS = 10


def denoise_chambolle(
    images: Tensor, *, weight: PositiveFloat = 0.4, tolerance: Fraction = 2e-4, rounds: IterationCount = 200
) -> Tensor:
    """Denoise with Chambolle's (2004) projection algorithm.

    Args:
        images: [N,C,H,W].
        weight: The weight of the total variation. Larger values smooth more.
        tolerance: A channel stops when its energy changes by less than this fraction of the initial energy.
        rounds: The maximum number of iterations.

    Returns:
        [N,C,H,W].
    """
    height, width = images.shape[2:]
    edge_indices = _find_far_edge_indices(images.device, height, width)

    def run_step(
        _: Tensor, noisy: Tensor, dual: Tensor, initial_energy: Tensor, previous_energy: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        divergence = _compute_divergence(dual, width)
        denoised = noisy - divergence
        differences = _compute_differences(denoised, edge_indices, width)
        norms = _compute_norms(differences)
        energy = (divergence * divergence).add_(norms, alpha=weight).sum(1)
        dual = dual.sub(differences, alpha=0.25).div_(torch.rsub(norms, 1, alpha=-0.25 / weight)[:, None])
        has_converged = ((previous_energy - energy).abs() < tolerance * initial_energy) | (energy == 0)
        return has_converged, (denoised, noisy, dual, torch.where(initial_energy < 0, energy, initial_energy), energy)

    def denoise_planes(planes: Tensor) -> Tensor:
        unknown_energy = planes.new_full(planes.shape[:1], -1)
        dual = planes.new_zeros(planes.shape[0], 2, height * width)
        return iterate_until_converged(run_step, (planes, planes, dual, unknown_energy, unknown_energy), rounds)

    denoised = map_chunks(denoise_planes, images.detach().reshape(-1, height * width))
    return _attach_diffusion_gradient(images, denoised, weight)


def denoise_bregman(
    images: Tensor, *, weight: PositiveFloat = 2.0, tolerance: Fraction = 1e-3, rounds: IterationCount = 100
) -> Tensor:
    """Denoise with the split Bregman method (Goldstein and Osher 2009).

    Args:
        images: [N,C,H,W].
        weight: The weight of the data term. Smaller values smooth more.
        tolerance: A channel stops when the root mean square of its update is at most this value.
        rounds: The maximum number of iterations.

    Returns:
        [N,C,H,W].
    """
    height, width = images.shape[2:]
    row_stride = width + 2
    border_indices = _find_border_indices(images.device, height + 2, row_stride)
    coupling = functional.pad(images.new_full((height, width), 2 / 9), (1, 1, 1, 1)).flatten()

    def run_step(
        current: Tensor, half_noisy: Tensor, bregman: Tensor, split: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        target = half_noisy - split[:, 0] - split[:, 1]
        for offset in (row_stride, 1, -row_stride, -1):
            _add_shifted(target, current, offset)
        shifted_differences = _compute_differences(current, border_indices, row_stride).add_(bregman)
        retained_fraction = torch.rsub(_compute_norms(shifted_differences), 1, alpha=-2 * weight).reciprocal_()[:, None]
        bregman = shifted_differences * retained_fraction
        split = shifted_differences.sub_(bregman, alpha=2)
        _add_shifted(target, split[:, 0], row_stride)
        _add_shifted(target, split[:, 1], 1)
        update = _propagate_update(target.sub_(current, alpha=4.5).mul_(coupling), coupling, row_stride)
        has_converged = (update * update).sum(1) <= tolerance**2 * height * width
        return has_converged, (current + update, half_noisy, bregman, split)

    def denoise_planes(planes: Tensor) -> Tensor:
        zeros = planes.new_zeros(planes.shape[0], 2, planes.shape[1])
        return iterate_until_converged(run_step, (planes, planes * 0.5, zeros, zeros), rounds)

    # scikit-image holds a one-pixel border constant: reflected at the top and left, replicated at the other sides.
    padded = images.detach().flatten(0, 1)
    for dim, side in ((1, height), (2, width)):
        padded = torch.cat([padded.narrow(dim, min(1, side - 1), 1), padded, padded.narrow(dim, side - 1, 1)], dim)
    denoised = map_chunks(denoise_planes, padded.flatten(1)).view_as(padded)[:, 1:-1, 1:-1]
    return _attach_diffusion_gradient(images, denoised.flatten(1), 0.5 / weight)


def _propagate_update(update: Tensor, coupling: Tensor, row_stride: int) -> Tensor:
    """Turn a Jacobi `update` into a Gauss-Seidel one, which passes `coupling` times each update down and to the right.

    The truncated series omits 0.3% of the update, and needs no loop over pixels.
    """
    start = row_stride + 1  # the first interior pixel
    interior_update = update[:, start:]
    interior_coupling = coupling[start:]
    total = update.clone()
    for _ in range(_GAUSS_SEIDEL_TERM_COUNT):
        neighbor_sums = total[:, 1:-row_stride] + total[:, row_stride:-1]
        total[:, start:] = torch.addcmul(interior_update, neighbor_sums, interior_coupling)
    return total


def _attach_diffusion_gradient(images: Tensor, denoised: Tensor, strength: float) -> Tensor:
    """Return the `denoised` planes as images, with the gradient of the edge-stopping diffusion that linearizes them."""
    height, width = images.shape[2:]

    def solve_diffusion(planes: Tensor, gradient: Tensor) -> Tensor:
        edge_indices = _find_far_edge_indices(planes.device, height, width)
        conductance = strength / (_compute_norms(_compute_differences(planes, edge_indices, width)) + 0.03)[:, None]
        scale = gradient.abs().amax(1, keepdim=True).clamp_min(1e-30)
        residual = gradient / scale
        solution = torch.zeros_like(residual)
        direction = residual.clone()
        squared_norm = (residual * residual).sum(1, keepdim=True)
        for _ in range(_CONJUGATE_GRADIENT_ITERATIONS):
            flux = _compute_differences(direction, edge_indices, width).mul_(conductance)
            product = direction - _compute_divergence(flux, width)
            step_size = squared_norm / (product * direction).sum(1, keepdim=True).clamp_min_(1e-20)
            solution.addcmul_(direction, step_size)
            residual.addcmul_(product, step_size, value=-1)
            previous_squared_norm = squared_norm.clamp_min(1e-20)
            squared_norm = (residual * residual).sum(1, keepdim=True)
            direction = residual.addcmul(direction, squared_norm / previous_squared_norm)
        return solution * scale

    return attach_custom_gradient(
        lambda gradient: map_chunks(solve_diffusion, denoised, gradient.view(denoised.shape)).view_as(gradient),
        images,
        exact=denoised.reshape(images.shape).clamp(0, 1),
    )


@cache_constant
def _find_far_edge_indices(device: torch.device, height: int, width: int) -> Tensor:
    """Return the indices in a flattened field [2,H,W] of the differences whose second pixel is outside the plane."""
    indices = torch.arange(2 * height * width).view(2, height, width)
    return torch.cat([indices[0, -1], indices[1, :, -1]]).to(device)


@cache_constant
def _find_border_indices(device: torch.device, height: int, width: int) -> Tensor:
    """Return the indices of the outermost rows and columns in a flattened field [2,H,W]."""
    indices = torch.arange(2 * height * width).view(2, height, width)
    return torch.cat([indices[:, [0, -1]].flatten(), indices[:, 1:-1, [0, -1]].flatten()]).to(device)


def _compute_differences(planes: Tensor, zero_indices: Tensor, row_stride: int) -> Tensor:
    """Return the forward differences [B,2,P] of `planes` [B,P], with zeros at `zero_indices` of each field."""
    pixel_count = planes.shape[1]
    if torch.compiler.is_compiling():  # a traced loop can't write to views through `out`
        differences = torch.cat([planes.roll(-offset, 1) - planes for offset in (row_stride, 1)], 1)
    else:
        differences = planes.new_empty(planes.shape[0], 2 * pixel_count)
        torch.sub(planes[:, row_stride:], planes[:, :-row_stride], out=differences[:, : pixel_count - row_stride])
        torch.sub(planes[:, 1:], planes[:, :-1], out=differences[:, pixel_count:-1])
    return differences.index_fill_(1, zero_indices, 0).view(-1, 2, pixel_count)


def _compute_divergence(field: Tensor, row_stride: int) -> Tensor:
    """Return the divergence [B,P] of a `field` [B,2,P] that is zero at the far edges."""
    vertical, horizontal = field.unbind(1)
    divergence = vertical + horizontal
    _add_shifted(divergence, vertical, row_stride, alpha=-1)
    _add_shifted(divergence, horizontal, 1, alpha=-1)
    return divergence


def _add_shifted(target: Tensor, source: Tensor, offset: int, alpha: float = 1) -> None:
    """Add `alpha * source[:, p - offset]` to `target[:, p]` in place, wherever both indices exist."""
    if offset > 0:
        target[:, offset:].add_(source[:, :-offset], alpha=alpha)
    else:
        target[:, :offset].add_(source[:, -offset:], alpha=alpha)


def _compute_norms(field: Tensor) -> Tensor:
    """Return the Euclidean norm [B,P] of each vector of `field` [B,2,P]."""
    vertical, horizontal = field.unbind(1)
    return (vertical * vertical).addcmul_(horizontal, horizontal).sqrt_()
