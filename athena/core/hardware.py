"""Devices, numeric precision, and batch sizes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from athena.core.errors import AthenaError

Workload = Literal["network", "transform", "attack"]

_CPU_BACKWARD_BYTES = 2**30


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Return `device` with its index filled in, or by default CUDA, then Apple's MPS, then the CPU.

    Raises:
        AthenaError: If `device` is not available.
    """
    if not device:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise AthenaError(f"device {device!r} is not available. Use 'cpu', or 'cuda' or 'mps' with a GPU.") from error


def get_model_device(model: nn.Module, default: torch.device) -> torch.device:
    """Return the device of the first parameter or buffer of `model`, or `default` if it has none."""
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def use_precision(device: torch.device, *, use_bfloat16: bool) -> Iterator[None]:
    """Run the block in a precision that is independent of the caller's settings, and restore those afterwards.

    Args:
        device: The device that the block computes on.
        use_bfloat16: If true, autocast to bfloat16 where `device` has it. Otherwise compute in IEEE float32, with
            autocast and TF32 disabled.
    """
    is_autocast = use_bfloat16 and has_bfloat16(device)
    with ExitStack() as stack:
        if not is_autocast:
            _disable_reduced_float32(device, stack)
        # A cached cast of a weight would be freed while a captured CUDA graph still reads it.
        stack.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=is_autocast, cache_enabled=False))
        yield


def _disable_reduced_float32(device: torch.device, stack: ExitStack) -> None:
    """Disable TF32 and bfloat16 arithmetic for float32 tensors on `device`, until `stack` closes."""
    backends: Any = torch.backends
    if device.type == "cuda":
        operators = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    else:
        operators = [backends.mkldnn.conv, backends.mkldnn.matmul]
    if all(operator.fp32_precision in ("none", "ieee") for operator in operators):
        return
    for operator in (*operators, backends.mkldnn.matmul):
        stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
    if device.type == "cuda":
        # torch raises when its legacy flags are read, as by `cudnn.flags()`, while they contradict `fp32_precision`.
        # They are therefore changed too, unless the caller's own settings are already contradictory.
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
    for operator in operators:
        operator.fp32_precision = "ieee"


def compute_batch_size(workload: Workload, images: Tensor) -> int:
    """Return how many images like `images` [N,C,H,W] to process at once on their device.

    Args:
        workload: "network" for a forward pass, whose activations then stay in a CPU's caches; "transform" for a
            transformation, which needs far less memory for each image; or "attack" for the state of an attack.
        images: A batch with the shape and device to size for.
    """
    value_count = images.shape[1:].numel()
    if workload == "transform":
        return max(1, (2**20 if images.is_cpu else 2**24) // value_count)
    if workload == "attack":
        return max(8, min(1024, 2**22 // value_count) if images.is_cpu else min(8192, 2**25 // value_count))
    pixel_count = torch.get_num_threads() * 2**17 if images.is_cpu else 2**22
    return max(8, min(2048, pixel_count // images.shape[2:].numel()))


def split_batch(workload: Workload, images: Tensor) -> Sequence[Tensor]:
    """Split `images` into batches of `compute_batch_size`. An export keeps one batch, so that its size stays free."""
    if torch.compiler.is_exporting():
        return [images]
    batch_size = compute_batch_size(workload, images)
    return [images] if len(images) <= batch_size else images.split(batch_size)


def compute_backward_memory_limit(device: torch.device) -> int:
    """Return how many bytes of activations one backward pass may hold on `device`.

    On a GPU it is a quarter to a half of the free memory: a power of two, so that batch sizes, and with them seeded
    results, don't follow small changes in free memory. On a CPU it is 1 GiB, since larger passes are no faster.
    """
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
    elif device.type == "mps":
        free_bytes = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    else:
        return _CPU_BACKWARD_BYTES
    return 1 << (max(free_bytes, 4).bit_length() - 2)
