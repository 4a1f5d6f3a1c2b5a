"""From a recipe and a dataset to the manifest of an untrained zoo."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from athena.core import seeds
from athena.core.errors import AthenaError, format_list, import_optional_dependency
from athena.core.hardware import compute_batch_size
from athena.core.image_io import Shape
from athena.data import Data, load_data
from athena.data.provenance import DataProvenance
from athena.networks import NetworkFactory
from athena.networks.classical import is_estimator
from athena.strategies import get_strategy
from athena.transforms import Transform, get, get_default_set_name, needs_fitting, resolve_transform_set
from athena.transforms.specs import TransformSet
from athena.zoo import assumptions
from athena.zoo.detection import require_detector_image_count
from athena.zoo.loading import restore_transform
from athena.zoo.manifest import (
    HARDENED,
    RESERVED_NAMES,
    SMOOTHED,
    UNDEFENDED,
    Manifest,
    PrivacyRecord,
    build_member_record,
)
from athena.zoo.pretrained import create_member_network, get_max_image_side
from athena.zoo.private import compute_noise_multiplier, require_private_network
from athena.zoo.recipe import Recipe, TrainingSettings
from athena.zoo.signatures import describe_network
from athena.zoo.splitting import DataSplit, split_by_class, split_by_hash


@dataclass(frozen=True)
class ZooPlan:
    """What `plan_zoo` prepares.

    Attributes:
        manifest: The manifest of the untrained zoo.
        training: The members' training settings.
        transforms: The members' fitted transformations.
        split: The training and validation indices.
        noise_multiplier: The noise of private training, or None.
    """

    manifest: Manifest
    training: TrainingSettings
    transforms: list[Transform]
    split: DataSplit
    noise_multiplier: float | None


def load_for_training(
    source: object,
    network: object,
    *,
    saved: Manifest | None = None,
    shape: Shape | None = None,
    size: tuple[int, int] | None = None,
    classes: Sequence[str] | None = None,
) -> Data:
    """Load a training set, with photos reduced to a size that suits the network.

    Args:
        source: Anything that `load_data` takes.
        network: The network's name or factory. Most built-in networks are designed for small images.
        saved: The manifest of the zoo that is being resumed, whose image shape is then the default.
        shape: As for `load_data`.
        size: As for `load_data`.
        classes: As for `load_data`.

    Returns:
        The training split of `source`.
    """
    if saved is not None and shape is None and size is None and not isinstance(source, Data):
        shape = saved.shape
    return load_data(source, shape=shape, size=size, classes=classes, largest=get_max_image_side(network))


def plan_zoo(
    recipe: Recipe, transforms: TransformSet | None, network: str | NetworkFactory, data: Data, saved: Manifest | None
) -> ZooPlan:
    """Do every check and preparation that comes before training. Nothing is written.

    Args:
        recipe: The settings.
        transforms: The members' transformations, or None for those of `recipe`.
        network: The network's name or factory.
        data: The dataset.
        saved: The manifest of the zoo that is being resumed, if any.

    Returns:
        The plan, whose manifest has no trained network.

    Raises:
        AthenaError: If the arguments don't fit each other, or would void the guarantee that `recipe` asks for.
    """
    if transforms is None and "transforms" not in recipe.model_fields_set:
        transform_list = _get_default_transforms(data.shape, recipe, saved)
    else:
        transform_list = resolve_transform_set(recipe.transforms if transforms is None else transforms)
    if is_estimator(network):
        _require_estimator_support(recipe)
    split = _split_data(data, recipe, saved)
    if recipe.detector:
        require_detector_image_count(len(split.validation_indices), recipe.detector)
    if recipe.privacy or recipe.partitions:
        _require_valid_guarantee(recipe, transform_list, network, data)
    training_indices = split.training_indices
    if not recipe.partitions:  # a partition's epochs must depend on its own size alone
        recipe = recipe.model_copy(update={"epochs": recipe.compute_schedule(len(training_indices))[1]})
    transform_list = fit_transforms(transform_list, data, training_indices, recipe.seed)
    noise_multiplier = None
    if recipe.privacy:
        noise_multiplier = compute_noise_multiplier(recipe.privacy, recipe, len(training_indices), len(transform_list))
    manifest = _build_manifest(recipe, transform_list, network, data, split)
    return ZooPlan(manifest, recipe.training, transform_list, split, noise_multiplier)


def require_distinct_names(transforms: list[Transform]) -> None:
    """Raise `AthenaError` if `transforms` is empty, or one of its names is repeated or reserved."""
    if not transforms:
        raise AthenaError("A zoo needs at least one transformation.")
    name_counts = Counter([*RESERVED_NAMES, *(transform.name for transform in transforms)])
    repeated_names = [name for name, count in name_counts.items() if count > 1]
    if repeated_names:
        raise AthenaError(
            f"Members need distinct names, but {format_list(repeated_names)} is taken. "
            "Name them with transforms.get(..., label=) or transforms.custom(..., name=)."
        )


def fit_transforms(transforms: list[Transform], data: Data, training_indices: Tensor, seed: int) -> list[Transform]:
    """Return copies of `transforms` that are fitted, with `seed`, on the images of `data` at `training_indices`.

    Raises:
        AthenaError: If their names are not distinct, or one fails on an image of `data`.
    """
    require_distinct_names(transforms)
    batch_size = compute_batch_size("transform", data.pixels)
    fitted_transforms = deepcopy(transforms)
    for transform in fitted_transforms:
        with seeds.seeded(seed, "fit", transform.name), torch.no_grad():
            transform.fit_batches(lambda: data.iterate_batches(batch_size, training_indices))
            transform.run(next(data.iterate_batches(1)))
    return fitted_transforms


def _split_data(data: Data, recipe: Recipe, saved: Manifest | None) -> DataSplit:
    """Split `data` as `recipe` says. A zoo that is resumed from the manifest `saved` keeps its validation images."""
    if len(data.labels.unique()) < 2:
        raise AthenaError(f"Training needs images of at least two classes, got {data}.")
    if recipe.partitions:
        return split_by_hash(data, recipe.partitions, recipe.validation, recipe.seed)
    if saved and saved.data and saved.data.fingerprint == data.compute_fingerprint():
        return DataSplit.from_validation_mask(torch.isin(torch.arange(len(data)), torch.tensor(saved.data.validation)))
    return split_by_class(data, recipe.validation, recipe.seed)


def _get_default_transforms(shape: Shape, recipe: Recipe, saved: Manifest | None) -> list[Transform]:
    """Return the transformations of the resumed zoo `saved`, or else the shipped set for images of `shape`.

    If `recipe` has partitions, the set is without the transformations that would rule out a certificate.
    """
    if saved is not None:
        records = {record.transform["label"]: record for record in saved.members}
        return [restore_transform(record, {}, saved.shape) for record in records.values()]
    transforms = resolve_transform_set(get_default_set_name(shape))
    if recipe.partitions:
        return [transform for transform in transforms if not (transform.is_randomized or needs_fitting(transform))]
    return transforms


def _require_valid_guarantee(
    recipe: Recipe, transforms: list[Transform], network: str | NetworkFactory, data: Data
) -> None:
    """Raise `AthenaError` if `transforms`, `network` or `data` would void the privacy or certificates of `recipe`."""
    # No certificate covers more samples than half of the partitions.
    assumptions.require_stable_shape_and_classes(data, recipe.partitions // 2 if recipe.partitions else 1)
    assumptions.require_stateless(transforms, data.shape)
    if recipe.privacy:
        assumptions.require_unfitted(transforms)
        with seeds.seeded(0, "placeholder weights"):
            require_private_network(create_member_network(network, data.shape, len(data.classes)), data.shape)


def _build_manifest(
    recipe: Recipe, transforms: list[Transform], network: str | NetworkFactory, data: Data, split: DataSplit
) -> Manifest:
    """Return the manifest of an untrained zoo. Partitions take the fitted `transforms` in rotation."""
    members = [build_member_record(transform) for transform in transforms]
    if recipe.partitions:
        members = list(map(build_member_record, cycle(transforms), range(recipe.partitions)))
    manifest = Manifest(
        shape=data.shape,
        classes=data.classes,
        strategy=get_strategy(recipe.strategy or "majority").name,
        network=describe_network(network, data.shape, len(data.classes)),
        training=recipe.training,
        members=members,
        baseline_settings=recipe.baselines,
        detection=recipe.detector,
    )
    if recipe.privacy:
        manifest.privacy = PrivacyRecord(method="dp-sgd", **dict(recipe.privacy))
        manifest.pending_fingerprint = data.compute_fingerprint()
        return manifest
    manifest.data = DataProvenance.from_split(data, split.validation_indices)
    if not recipe.partitions:
        manifest.undefended = build_member_record(get("clean", label=UNDEFENDED))
    if recipe.baselines:
        noise = get("noise_gaussian", label=SMOOTHED, variance=recipe.baselines.sigma**2)
        manifest.baselines = [build_member_record(get("clean", label=HARDENED)), build_member_record(noise)]
    return manifest


def _require_estimator_support(recipe: Recipe) -> None:
    unsupported = [name for name in ("hardening", "baselines", "augment", "privacy") if getattr(recipe, name)]
    if unsupported:
        raise AthenaError(f"A scikit-learn classifier can't be trained with {' or '.join(unsupported)}.")
    import_optional_dependency("skops", "classical")  # before fitting, whose result can't be saved without it
