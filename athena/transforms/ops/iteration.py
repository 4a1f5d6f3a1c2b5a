"""Iterating until each image has converged, with a result that does not depend on the other images in the batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, Sequence[Tensor]]]
"""Maps the state tensors to (has_converged [B], the next state tensors). It must not modify its arguments."""

# Below this number of values, reading the convergence flags costs an accelerator more than an iteration does.
_MIN_VALUES_TO_SYNCHRONIZE = 2**20


def iterate_until_converged(step: Step, state: Sequence[Tensor], max_iterations: int) -> Tensor:
    """Repeat `step`, and return the first state tensor as it was when each sample first converged.

    An accelerator runs all `max_iterations` without host synchronization in a CUDA graph and on small batches.

    Args:
        step: One iteration.
        state: The initial tensors, each with the batch as its first dimension.
        max_iterations: A sample that has not converged by then keeps its last value.

    Returns:
        A tensor of the shape of `state[0]`.
    """
    first_tensor = state[0]
    if torch.compiler.is_exporting():
        return _iterate_in_exported_loop(step, state, max_iterations)
    is_capturing = first_tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    if first_tensor.is_cpu or (first_tensor.numel() >= _MIN_VALUES_TO_SYNCHRONIZE and not is_capturing):
        return _iterate_with_early_exit(step, state, max_iterations)
    result = first_tensor
    is_finished = first_tensor.new_zeros(first_tensor.shape[0], dtype=torch.bool)
    for _ in range(max_iterations):
        is_finished, result, *state = _run_masked_step(step, is_finished, result, *state)
    return result


def _run_masked_step(step: Step, is_finished: Tensor, result: Tensor, *state: Tensor) -> list[Tensor]:
    """Run `step` on every sample, update `result` for the unfinished ones, and return the next arguments."""
    has_converged, next_state = step(*state)
    result = torch.where(is_finished.view(-1, *[1] * (result.ndim - 1)), result, next_state[0])
    return [is_finished | has_converged, result, *next_state]


def _iterate_in_exported_loop(step: Step, state: Sequence[Tensor], max_iterations: int) -> Tensor:
    """Record `step` once, in a loop operator, so that the program's size does not grow with `max_iterations`."""

    def should_continue(iteration: Tensor, is_finished: Tensor, *_: Tensor) -> Tensor:
        return (iteration < max_iterations) & ~is_finished.all()

    def run_iteration(iteration: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        # The operator forbids outputs that alias its inputs or each other.
        return iteration + 1, *(tensor.clone() for tensor in _run_masked_step(step, *carried))

    iteration = state[0].new_zeros((), dtype=torch.long)
    is_finished = state[0].new_zeros(state[0].shape[0], dtype=torch.bool)
    carried = (iteration, is_finished, *(tensor.clone() for tensor in (state[0], *state)))
    return torch.while_loop(should_continue, run_iteration, carried)[2]


def _iterate_with_early_exit(step: Step, state: Sequence[Tensor], max_iterations: int) -> Tensor:
    """Run `step` only while samples are left, and drop the finished ones once they are a quarter of the batch."""
    result = torch.empty_like(state[0])
    sample_indices = torch.arange(len(result), device=result.device)
    is_running = torch.ones_like(sample_indices, dtype=torch.bool)
    for iteration in range(1, max_iterations + 1):
        has_converged, state = step(*state)
        is_finishing = is_running & has_converged if iteration < max_iterations else is_running
        if not is_finishing.any():
            continue
        result[sample_indices[is_finishing]] = state[0][is_finishing]
        is_running = is_running & ~is_finishing
        running_indices = is_running.nonzero()[:, 0]
        if not len(running_indices):
            break
        if len(running_indices) <= 0.75 * len(is_running):
            state = [tensor.index_select(0, running_indices) for tensor in state]
            sample_indices = sample_indices[running_indices]
            is_running = is_running[running_indices]
    return result
