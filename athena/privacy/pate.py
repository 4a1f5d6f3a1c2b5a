"""Private aggregation of teacher ensembles (Papernot et al. 2017, 2018)."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError, build_unknown_name_error, require_counts
from athena.core.hardware import choose_device
from athena.core.outputs import open_output_directory
from athena.core.progress import track_progress
from athena.data import Data, load_data, load_images
from athena.data.loading import load_optionally_labeled_data
from athena.ensemble import Ensemble
from athena.networks import NetworkFactory
from athena.privacy.copies import require_disjoint
from athena.privacy.label_propagation import Labels, compute_features, propagate_labels, select_representatives
from athena.privacy.ledger import BudgetSpent, Ledger
from athena.transforms import Transform, TransformLike, resolve_transform
from athena.zoo import Zoo, assumptions, storage, train_zoo
from athena.zoo.building import read_training_recipe
from athena.zoo.jobs import MemberJob
from athena.zoo.manifest import Manifest, PrivacyRecord, build_member_record
from athena.zoo.recipe import TrainingSettings, read_recipe
from athena.zoo.secure_noise import Float64Array
from athena.zoo.signatures import compute_member_signature, describe_network

AGGREGATORS = ("confident-gnmax", "gnmax", "lnmax")
_WORKER_OPTIONS = ("device", "workers", "ray")
_STUDENT_EPOCHS = 6


@dataclass(frozen=True)
class Student:
    """The result of `train_pate`.

    Attributes:
        zoo: A zoo whose only member is the student.
        epsilon: The epsilon of its guarantee.
        delta: The delta of its guarantee.
        answers: The number of noisy labels that it learned from.
        data_dependent_epsilon: For comparison with papers. It is not saved, and not safe to publish.
    """

    zoo: Zoo
    epsilon: float
    delta: float
    answers: int
    data_dependent_epsilon: float = field(repr=False)


class _Aggregator(NamedTuple):
    """`query` maps vote counts [K] to a noisy label or -1. `expected_cost` is its typical charge to the ledger."""

    query: Callable[[Float64Array], int]
    expected_cost: float


def train_pate(
    private: object,
    public: object,
    *,
    epsilon: float,
    delta: float = 1e-5,
    teachers: int = 250,
    aggregator: str = "confident-gnmax",
    transform: TransformLike = "clean",
    teacher_network: Any = "scatter-linear",
    network: Any = "small-cnn",
    epochs: int | None = None,
    out: str | PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    **worker_options: Any,
) -> Student:
    """Train teachers on disjoint partitions of private data, and a student on public images that they label.

    Args:
        private: The labeled private data, as `load_data` takes it.
        public: Images [N,C,H,W] of the same shape, a directory of images, or a dataset, whose labels are ignored.
        epsilon: The privacy budget, for adding or removing one private sample.
        delta: It must be below 1 / the number of private images.
        teachers: The number of teachers, which are never saved. The noise is proportional to it.
        aggregator: "confident-gnmax", "gnmax" or "lnmax".
        transform: The transformation in front of the teachers and the student.
        teacher_network: The teachers' network, as for `train_zoo`.
        network: The student's network.
        epochs: The student's epochs. The default is 6.
        out: A directory without a zoo, to save the student in.
        seed: The seed of everything but the privacy noise, which has none.
        progress: Whether to show progress on standard error.
        **worker_options: `device`, `workers` and `ray`, as for `train_zoo`.

    Returns:
        The student, with its guarantee.

    Raises:
        AthenaError: If an assumption of the guarantee does not hold, or the budget allows too few answers.
    """
    _require_worker_options(worker_options)
    student_settings = {"optimizer": "adamw", "epochs": epochs or _STUDENT_EPOCHS, "validation": 0, "seed": seed}
    training = read_training_recipe(None, student_settings, network).training
    require_counts(minimum=2, teachers=teachers)
    directory = None if out is None else Path(out).expanduser()
    if directory is not None:
        storage.require_no_zoo(directory)
    ledger = Ledger(epsilon, delta)
    private_data, public_data = _load_datasets(private, public, delta)
    shared_transform = resolve_transform(transform)
    assumptions.require_unfitted([shared_transform])
    vote_aggregator = _create_aggregator(aggregator, ledger, teachers)
    query_count = _compute_query_count(ledger, vote_aggregator, public_data)
    require_disjoint(private_data, public_data)
    teacher_settings = {"partitions": teachers, "validation": 0, "seed": seed, "progress": progress, **worker_options}
    teacher_zoo = train_zoo(private_data, transforms=[shared_transform], network=teacher_network, **teacher_settings)
    with seeds.seeded(seed, "pate"):
        features = compute_features(public_data, shared_transform)
        query_indices = select_representatives(features, query_count)
        noisy_labels = _query_teachers(teacher_zoo.ensemble(), public_data, query_indices, vote_aggregator)
    labels = propagate_labels(features, noisy_labels, len(public_data.classes))
    student_data = Data(public_data.pixels, labels, public_data.classes)
    zoo = _train_student(student_data, shared_transform, network, training, worker_options.get("device"), progress)
    zoo = _publish_student(zoo, PrivacyRecord(method="pate", epsilon=epsilon, delta=delta), directory)
    return Student(zoo, epsilon, delta, int((noisy_labels >= 0).sum()), ledger.data_dependent_epsilon)


def _require_worker_options(options: dict[str, Any]) -> None:
    """Reject any other setting of `train_zoo`, as it could make the teachers depend on each other's data."""
    for name in options.keys() - _WORKER_OPTIONS:
        read_recipe(None, {name: options[name]})  # gives the upgrade step for a removed option
        raise build_unknown_name_error("train_pate option", name, _WORKER_OPTIONS)


def _load_datasets(private: object, public: object, delta: float) -> tuple[Data, Data]:
    """Return the checked private data, and the public images with its classes and placeholder labels."""
    private_data = load_data(private)
    assumptions.require_small_delta(delta, len(private_data))
    assumptions.require_stable_shape_and_classes(private_data, 1)
    if isinstance(public, str | PathLike):
        pixels = torch.cat([images for _, images in load_images(str(public), private_data.shape)])
    else:
        pixels = load_optionally_labeled_data(public, shape=private_data.shape).pixels
    public_data = Data(pixels, torch.zeros(len(pixels)), private_data.classes)
    # With declared classes, the teachers' zoo skips the stricter check that poisoning certificates need.
    return Data(private_data.pixels, private_data.labels, private_data.classes), public_data


def _create_aggregator(name: str, ledger: Ledger, teacher_count: int) -> _Aggregator:
    """Return the aggregator `name`, with the papers' noise scaled to `teacher_count`."""
    sigma = 0.16 * teacher_count
    if name == "lnmax":
        return _Aggregator(partial(ledger.lnmax, scale=sigma / 2), 8 / sigma**2)
    if name == "gnmax":
        return _Aggregator(partial(ledger.gnmax, sigma=sigma), 1 / sigma**2)
    if name == "confident-gnmax":
        query = partial(
            ledger.confident_gnmax, threshold=0.6 * teacher_count, check_sigma=0.4 * teacher_count, sigma=sigma
        )
        return _Aggregator(query, 0.8 / sigma**2)
    raise build_unknown_name_error("aggregator", name, AGGREGATORS)


def _compute_query_count(ledger: Ledger, aggregator: _Aggregator, public_data: Data) -> int:
    query_count = min(int(ledger.budget / aggregator.expected_cost), len(public_data) // 2)
    if query_count < len(public_data.classes):
        raise AthenaError(
            f"The budget and the public images allow {query_count} answers for {len(public_data.classes)} classes. "
            "Use more teachers, a larger epsilon, or more public images."
        )
    return query_count


@torch.no_grad()
def _query_teachers(teachers: Ensemble, public_data: Data, indices: Tensor, aggregator: _Aggregator) -> Labels:
    """Return labels [N]: noisy ones at `indices`, in order until the budget is spent, and -1 elsewhere."""
    predictions = teachers.member_logits(public_data.pixels[indices]).argmax(2).T
    labels = np.full(len(public_data), -1)
    with suppress(BudgetSpent):
        for index, teacher_labels in zip(indices.tolist(), predictions, strict=True):
            vote_counts = teacher_labels.bincount(minlength=len(public_data.classes))
            labels[index] = aggregator.query(vote_counts.double().numpy())
    if (labels < 0).all():
        raise AthenaError("The teachers agreed on no image. Use fewer teachers, or more private data.")
    return labels


def _train_student(
    data: Data,
    transform: Transform,
    network: str | NetworkFactory,
    training: TrainingSettings,
    device: str | torch.device | None,
    progress: bool,
) -> Zoo:
    """Return an unsaved zoo of the student alone. Of the private data it has only the shape and the class names."""
    job = MemberJob(transform.name, transform, network, training, torch.arange(len(data)))
    target_device = choose_device(device)
    with track_progress("Training the student", 1, show=progress) as update_progress:
        student = job.run(data, target_device, update_progress)
    network_record = describe_network(network, data.shape, len(data.classes))
    record = build_member_record(transform)
    if network_record.layout is not None:
        record.signature = compute_member_signature(student.cpu(), data.shape)
    manifest = Manifest(
        shape=data.shape,
        classes=data.classes,
        strategy="majority",
        network=network_record,
        training=training,
        members=[record],
    )
    return Zoo([student.to(target_device)], None, manifest, None)


def _publish_student(zoo: Zoo, privacy: PrivacyRecord, directory: Path | None) -> Zoo:
    """Return the student's `zoo` with the guarantee `privacy`, saved in `directory` unless that is None."""
    manifest = zoo.manifest.model_copy(update={"privacy": privacy})
    if directory is not None:
        with open_output_directory(directory, reserved=storage.ZOO_FILE_PATTERNS) as output:
            record = manifest.members[0]
            record.sha256 = storage.write_weights(output.staging, record, zoo.members[0].network)
            storage.write_manifest(output.staging, manifest)
    return Zoo(zoo.members, None, manifest, directory)
