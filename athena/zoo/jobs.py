"""The job that trains one member, and how jobs are distributed over processes and CUDA streams."""

import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import batched, islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from athena.core import seeds
from athena.core.errors import AthenaError, require_counts
from athena.core.geometry import expand_per_image
from athena.core.hardware import choose_device
from athena.core.models import enable_gradients
from athena.core.progress import ProgressCallback, ignore_progress
from athena.core.workers import Workers
from athena.data import Data
from athena.ensemble import Member
from athena.networks import NETWORKS, NetworkFactory
from athena.networks.classical import EstimatorNetwork, is_estimator
from athena.transforms import Transform
from athena.zoo.member_losses import build_member_loss, transform_images
from athena.zoo.pretrained import create_member_network
from athena.zoo.recipe import TrainingSettings
from athena.zoo.training import TrainingRun, complete_runs

_SURROGATE_STEP_FRACTION = 0.5
# Below this number of pixel values over all epochs, a new process takes longer to start than it saves.
_MIN_VALUES_FOR_PROCESSES = 5e7
# Above these, one network keeps all cores busy, and a copy of the data in each process would cost too much memory.
_MAX_SMALL_IMAGE_VALUES = 3 * 64 * 64
_MAX_COPIED_DATA_BYTES = 2**29
# One network above this size keeps a GPU busy by itself.
_MAX_CONCURRENT_PARAMETERS = 2**21
_MAX_STREAM_COUNT = 16
_GPU_BYTES_PER_STREAM = 2**32


@dataclass(frozen=True)
class MemberJob:
    """The training of one member. It can be pickled, and its result depends only on its fields and the data.

    Attributes:
        name: The member's name, from which its seed is derived.
        transform: The member's fitted transformation.
        network: The name or factory of its network.
        training: The training settings.
        indices: The indices [N] of its training images in the data.
        noise: The noise multiplier of DP-SGD, or None. A private job is seeded from system entropy.
    """

    name: str
    transform: Transform
    network: str | NetworkFactory
    training: TrainingSettings
    indices: Tensor
    noise: float | None = None

    def run(self, data: Data, device: torch.device, update_progress: ProgressCallback = ignore_progress) -> Member:
        """Return the member, trained on `device` and in evaluation mode. See `train_members`."""
        return train_members([self], data, device, update_progress)[0]


def train_members(
    jobs: Sequence[MemberJob], data: Data, device: torch.device, update_progress: ProgressCallback = ignore_progress
) -> list[Member]:
    """Run a group of jobs. On CUDA they train concurrently, and each gives the result that it would give alone.

    Args:
        jobs: One group from `group_jobs`.
        data: The images that the jobs' `indices` refer to.
        device: The device to train on.
        update_progress: Receives amounts that add up to 1 for each job.

    Returns:
        The members in the order of `jobs`, on `device` and in evaluation mode.

    Raises:
        AthenaError: If a network is invalid or diverges, or a partitioned job can't be deterministic on `device`.
    """
    members = []
    runs = []
    with enable_gradients(), ExitStack() as stack:
        if device.type != "cpu" and any(job.training.partitions for job in jobs):
            stack.enter_context(_use_deterministic_algorithms())
        for job in jobs:
            seed = job.training.seed if job.noise is None else secrets.randbits(128)
            with seeds.seeded(seed, "member", job.name):
                network = create_member_network(job.network, data.shape, len(data.classes), pretrained=True)
                members.append(Member(job.transform, network, name=job.name).to(device))
                if isinstance(job.network, str) and job.network in NETWORKS:
                    stack.enter_context(_use_channels_last_weights(network))
                if job.network == "small-cnn" and _has_fixed_stem(job.training, data):
                    stack.enter_context(_freeze_stem(network))
                run = _create_run(job, members[-1], data, device)
            if run is None:
                update_progress(1, job.name)
            else:
                runs.append(run)
        complete_runs(runs, update_progress)
    return [member.eval() for member in members]


def _create_run(job: MemberJob, member: Member, data: Data, device: torch.device) -> TrainingRun | None:
    """Return the gradient training that `member` needs, if any. A scikit-learn classifier is fitted here."""
    image_count = len(job.indices)
    network = member.network
    if image_count < 2:  # a partition can be that small, and then votes untrained
        return None
    if not isinstance(network, EstimatorNetwork):
        compute_loss = build_member_loss(member, data, job.indices, job.training, device)
        return TrainingRun(job.name, network, compute_loss, image_count, job.training, noise_multiplier=job.noise)
    images = transform_images(member.transform.run, data, job.indices, device, torch.float32)
    network.fit(job.network, images, data.labels[job.indices])
    if not network.uses_surrogate_gradient:
        return None

    def compute_surrogate_loss(indices: Tensor) -> Tensor:
        """The surrogate learns the estimator's outputs around the data too, since attacks query it there."""
        radius = 0.3 * expand_per_image(seeds.draw_uniform(images, len(indices))).square()
        queries = (images[indices] + radius * seeds.draw_uniform(images[indices], low=-1)).clamp(0, 1)
        return functional.cross_entropy(network.stand_in(queries), network(queries).softmax(1))

    # The zoo's optimizer is ignored: attacks transfer better from a surrogate that is trained with AdamW.
    settings = TrainingSettings(epochs=job.training.epochs, batch_size=job.training.batch_size)
    return TrainingRun(
        job.name,
        network.stand_in,
        compute_surrogate_loss,
        image_count,
        settings,
        step_fraction=_SURROGATE_STEP_FRACTION,
    )


def _has_fixed_stem(settings: TrainingSettings, data: Data) -> bool:
    """Whether small-cnn keeps its random first layer: 32 filters already span the 9 values of a grayscale patch."""
    return settings.optimizer == "muon" and data.shape[0] == 1 and settings.hardening is None


@contextmanager
def _freeze_stem(network: nn.Module) -> Iterator[None]:
    """End the backward pass at the second convolution, which saves about 30% of a step on a CPU."""
    for parameter in islice(network.parameters(), 3):  # the kernel, and the scale and bias of its batch norm
        parameter.requires_grad_(False)
    yield
    network.requires_grad_()


@contextmanager
def _use_channels_last_weights(network: nn.Module) -> Iterator[None]:
    """Match the kernels' layout to that of the built-in networks' activations, which saves a copy in every pass."""
    network.to(memory_format=torch.channels_last)
    yield
    network.to(memory_format=torch.contiguous_format)


@contextmanager
def _use_deterministic_algorithms() -> Iterator[None]:
    """A poisoning certificate assumes that a partition's weights are a function of its images alone."""
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
        try:
            yield
        except RuntimeError as error:
            if "deterministic" not in str(error):
                raise
            raise AthenaError(f"partitions need deterministic training. Use device='cpu', because {error}") from error


def group_jobs(jobs: Sequence[MemberJob], data: Data, workers: Workers) -> list[list[MemberJob]]:
    """Split `jobs` into groups for `train_members`, keeping their order.

    Args:
        jobs: Jobs with the same network.
        data: Their images.
        workers: Where the groups will run.

    Returns:
        Groups of up to 16 jobs for small networks on local CUDA devices, and of one job otherwise.
    """
    device = workers.devices[0]
    group_size = 1
    if device.type == "cuda" and workers.ray is None and jobs and _is_small_network(jobs[0].network, data):
        stream_count = min(_MAX_STREAM_COUNT, torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_STREAM)
        group_size = max(1, min(stream_count, math.ceil(len(jobs) / len(workers.devices))))
    return [list(group) for group in batched(jobs, group_size)]


def _is_small_network(network: str | NetworkFactory, data: Data) -> bool:
    if is_estimator(network) or math.prod(data.shape) > _MAX_SMALL_IMAGE_VALUES:
        return False
    with seeds.seeded(0, "placeholder weights"):
        parameters = create_member_network(network, data.shape, len(data.classes)).parameters()
    return sum(parameter.numel() for parameter in parameters) <= _MAX_CONCURRENT_PARAMETERS


def choose_workers(
    data: Data, device: str | torch.device | None, max_workers: int | None, ray: str | None, jobs: list[MemberJob]
) -> Workers:
    """Decide where jobs run.

    Args:
        data: The jobs' images.
        device: The requested device. None and "cuda" stand for all GPUs, if there are any.
        max_workers: The largest number of local processes, or None for one on each core or GPU.
        ray: The address of a Ray cluster to use instead of local processes.
        jobs: All of the zoo's jobs, finished ones included: their number sets the thread count, on which the last
            digits of the weights depend.

    Returns:
        The workers.

    Raises:
        AthenaError: If `max_workers` is not a positive integer, or `device` is not available.
    """
    require_counts(workers=1 if max_workers is None else max_workers)
    target_device = choose_device(device)
    core_count = torch.get_num_threads()
    image_values = math.prod(data.shape)
    is_data_large = data.pixels.nbytes > _MAX_COPIED_DATA_BYTES
    # A partition's weights must not depend on the size of the other partitions, not even through the thread count.
    is_partitioned = any(job.training.partitions for job in jobs)
    uses_all_cores = image_values > _MAX_SMALL_IMAGE_VALUES or (is_data_large and not is_partitioned)
    thread_count = core_count if uses_all_cores else max(1, core_count // max(1, len(jobs)))
    if target_device.type == "cuda" and device in (None, "cuda"):
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    else:
        devices = [target_device] * (core_count // thread_count if target_device.type == "cpu" else 1)
    total_images = sum(len(job.indices) * job.training.compute_schedule(max(1, len(job.indices)))[1] for job in jobs)
    if is_data_large or (max_workers is None and image_values * total_images < _MIN_VALUES_FOR_PROCESSES):
        max_workers = 1
    return Workers(devices[:max_workers], thread_count, ray)
