"""Named random streams. Outside a `seeded` block, draws come from system entropy."""

import hashlib
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_stream: ContextVar[torch.Generator | None] = ContextVar("stream", default=None)
_fixed_generator: ContextVar[torch.Generator | None] = ContextVar("fixed_generator", default=None)
_last_entropy_seed: ContextVar[int | None] = ContextVar("last_entropy_seed", default=None)


@contextmanager
def seeded(seed: int, *names: object) -> Iterator[None]:
    """Make every random draw in the block a function of `seed` and `names`.

    Users' networks and transformations draw from the global generators of torch (on the CPU and on the accelerator),
    NumPy and Python, so those are seeded too. Their states are restored when the block ends.

    Args:
        seed: Any integer.
        names: Values whose string forms distinguish this stream from others with the same `seed`.
    """
    digest = hashlib.sha256("\0".join(map(str, (seed, *names))).encode()).digest()
    previous_states = _GlobalStates()
    token = _stream.set(torch.Generator().manual_seed(int.from_bytes(digest[:7])))
    try:
        torch_seed = int.from_bytes(digest[8:15])
        torch.default_generator.manual_seed(torch_seed)
        if previous_states.device_states:
            backend = previous_states.backend
            (getattr(backend, "manual_seed_all", None) or backend.manual_seed)(torch_seed)
        np.random.seed(int.from_bytes(digest[16:20]))
        random.seed(int.from_bytes(digest[24:]))
        with use_generator(None):
            yield
    finally:
        previous_states.restore()
        _stream.reset(token)


@contextmanager
def use_generator(generator: torch.Generator | None) -> Iterator[None]:
    """Make `create_generator` return `generator` for its type of device, as a CUDA graph that registered it needs."""
    token = _fixed_generator.set(generator)
    try:
        yield
    finally:
        _fixed_generator.reset(token)


@dataclass
class DrawRecord:
    """The result of `detect_random_draws`. `has_drawn` is set when the block ends."""

    has_drawn: bool = False


@contextmanager
def detect_random_draws() -> Iterator[DrawRecord]:
    """Record whether the block draws from a global generator (torch on any device, NumPy, Python) or from `draw_*`.

    Draws from a generator object that the caller's code owns are not visible.
    """
    record = DrawRecord()
    initial_fingerprint = _compute_state_fingerprint()
    yield record
    record.has_drawn = _compute_state_fingerprint() != initial_fingerprint


class _GlobalStates:
    """A snapshot of the global generators. An accelerator that is not initialized yet is left uninitialized."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        self.backend: Any = getattr(torch, accelerator.type if accelerator else "cuda")
        is_active = getattr(self.backend, "is_initialized", self.backend.is_available)()
        device_count = self.backend.device_count() if is_active else 0
        self.device_states = [self.backend.get_rng_state(index) for index in range(device_count)]
        self.cpu_state = torch.get_rng_state()
        self.python_state = random.getstate()
        self.numpy_state: Any = np.random.get_state(legacy=False)
        if "key" in self.numpy_state["state"]:  # a list compares by value, and is restored ten times faster
            self.numpy_state["state"]["key"] = self.numpy_state["state"]["key"].tolist()

    def restore(self) -> None:
        for index, state in enumerate(self.device_states):
            self.backend.set_rng_state(state, index)
        torch.set_rng_state(self.cpu_state)
        random.setstate(self.python_state)
        np.random.set_state(self.numpy_state)


def _compute_state_fingerprint() -> list[object]:
    """Return a value that changes with every draw that `detect_random_draws` reports."""
    states = _GlobalStates()
    own_states = [generator.get_state() for generator in (_stream.get(), _fixed_generator.get()) if generator]
    torch_states = [states.cpu_state, *states.device_states, *own_states]
    torch_bytes = [state.numpy().tobytes() for state in torch_states]
    return [torch_bytes, states.python_state, states.numpy_state, _last_entropy_seed.get()]


def draw_seed() -> int:
    """Return the next seed of the current stream, in [0, 2**62)."""
    stream = _stream.get()
    if stream is not None:
        return int(torch.randint(2**62, (), generator=stream, device="cpu"))
    seed = secrets.randbits(62)
    _last_entropy_seed.set(seed)
    return seed


def create_generator(device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator on `device` that is seeded from the current stream.

    Inside `use_generator` it is that generator. Otherwise, during CUDA graph capture, it is the device's default
    generator, which advances at every replay of the graph.
    """
    device = torch.device(device)
    fixed_generator = _fixed_generator.get()
    if fixed_generator is not None and fixed_generator.device.type == device.type:
        return fixed_generator
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.Generator(device).manual_seed(draw_seed())


def draw_uniform(like: Tensor, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Return float32 samples from [`low`, `high`) on the device of `like`, in `shape` or else the shape of `like`."""
    if torch.compiler.is_exporting():  # ONNX has no in-place sampling
        return low + (high - low) * torch.rand(shape or like.shape, dtype=torch.float32, device=like.device)
    samples = torch.empty(shape or like.shape, dtype=torch.float32, device=like.device)
    return samples.uniform_(low, high, generator=create_generator(like.device))


def draw_normal(like: Tensor, *shape: int) -> Tensor:
    """Return float32 standard normal samples on the device of `like`, in `shape` or else the shape of `like`."""
    return torch.randn(shape or like.shape, dtype=torch.float32, **_build_sampling_options(like))


def draw_integers(like: Tensor, upper_bound: int, *shape: int) -> Tensor:
    """Return int64 samples from [0, `upper_bound`) in `shape`, on the device of `like`."""
    return torch.randint(upper_bound, shape, **_build_sampling_options(like))


def _build_sampling_options(like: Tensor) -> dict[str, Any]:
    """Return the device of `like` and a generator on it. An exported graph can't hold one, and uses its runtime's."""
    if torch.compiler.is_exporting():
        return {"device": like.device}
    return {"device": like.device, "generator": create_generator(like.device)}
