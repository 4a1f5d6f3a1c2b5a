"""What an operation needs in order to run eagerly, in a CUDA graph and in an exported program alike."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, lru_cache, wraps
from typing import Any, Concatenate, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from athena.core import seeds

_MAX_CPU_CONSTANTS = 256
_CHUNK_VALUES_PER_THREAD = 2**19


def is_eager_cpu(tensor: Tensor) -> bool:
    """Return whether `tensor` is in host memory and not being traced, so that code may read its values or size."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def draw_samples(sampler: Callable[..., Tensor], images: Tensor, *shape: int) -> Tensor:
    """Draw from the current seed stream, or in an export from the runtime's own generator.

    Args:
        sampler: `torch.rand` or `torch.randn`.
        images: Gives the device, and the default shape.
        *shape: The shape of the result.

    Returns:
        Float32 samples.
    """
    options = {} if torch.compiler.is_exporting() else {"generator": seeds.create_generator(images.device)}
    return sampler(shape or images.shape, dtype=torch.float32, device=images.device, **options)


def cache_constant[**P, T](
    build: Callable[Concatenate[torch.device, P], T],
) -> Callable[Concatenate[torch.device, P], T]:
    """Cache a function that builds tensors from a device and hashable parameters.

    The tensors are ordinary ones even if the first call is traced or in inference mode. Those on an accelerator are
    never evicted, because a CUDA graph holds their addresses and no reference to them.

    Args:
        build: Takes the device as its first parameter. Callers must not modify what it returns.

    Returns:
        The caching function.
    """

    def build_untraced(*arguments: Any, **keywords: Any) -> T:
        tracing_disabled = _disable_current_modes() if torch.compiler.is_compiling() else nullcontext()
        with tracing_disabled, torch.inference_mode(False), torch.no_grad():
            return build(*arguments, **keywords)

    get_on_cpu = lru_cache(maxsize=_MAX_CPU_CONSTANTS)(build_untraced)
    get_on_accelerator = cache(build_untraced)

    @wraps(build)
    def get_cached(device: torch.device, *arguments: Any, **keywords: Any) -> T:
        return (get_on_cpu if device.type == "cpu" else get_on_accelerator)(device, *arguments, **keywords)

    return cast(Callable[Concatenate[torch.device, P], T], get_cached)


@cache_constant
def get_constant(device: torch.device, values: float | tuple[Any, ...]) -> Tensor:
    """Return `values`, a number or nested tuples, as a float32 tensor on `device` that is uploaded only once."""
    return torch.tensor(values, dtype=torch.float32).to(device)


def map_chunks(function: Callable[..., Tensor], *batches: Tensor, copy_count: int = 1) -> Tensor:
    """Apply a function that makes many passes over its input to chunks that stay in the CPU's caches.

    Args:
        function: Maps one chunk of each of `batches` to a tensor with the same first dimension.
        *batches: Tensors with the same first dimension. They are split only in eager mode on the CPU.
        copy_count: How many times more temporary memory `function` needs than a few copies of its input.

    Returns:
        The results, concatenated.
    """
    first_batch = batches[0]
    if is_eager_cpu(first_batch):
        value_count = first_batch.shape[1:].numel() * copy_count
        chunk_size = max(1, _CHUNK_VALUES_PER_THREAD * torch.get_num_threads() // value_count)
        if first_batch.shape[0] > chunk_size:
            return torch.cat(list(map(function, *(batch.split(chunk_size) for batch in batches))))
    return function(*batches)
