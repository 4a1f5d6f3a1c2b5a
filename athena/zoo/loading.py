"""Loading a saved zoo. The user's own network and transformations must match those that it was trained with."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from athena.core import seeds
from athena.core.errors import AthenaError, format_list
from athena.core.hardware import choose_device
from athena.core.image_io import Shape
from athena.ensemble import Member
from athena.ensemble.detectors import Detector
from athena.ensemble.smoothing import Smoothed
from athena.networks import NetworkFactory
from athena.transforms import Transform, TransformLike, resolve_transform
from athena.transforms.custom import CustomTransform
from athena.zoo.detection import load_detectors
from athena.zoo.manifest import SMOOTHED, Manifest, MemberRecord
from athena.zoo.pretrained import create_member_network
from athena.zoo.signatures import describe_network, require_member_signature
from athena.zoo.storage import read_manifest, read_weights
from athena.zoo.wrapped import load_wrapped
from athena.zoo.zoo import Zoo

SuppliedTransforms = Mapping[str, TransformLike] | Iterable[TransformLike]

_SIGNATURE_TOLERANCE = 1e-3


def load_zoo(
    path: str | PathLike[str],
    *,
    network: Any = None,
    transforms: SuppliedTransforms = (),
    device: str | torch.device | None = None,
) -> Zoo:
    """Load a saved zoo or wrapped model. No code comes from the directory, so the user's own is supplied again.

    Args:
        path: The zoo's directory, in any format since 0.1.0.
        network: The user's network factory, or the user's model that was wrapped.
        transforms: The user's own transformations: a list, or a mapping from their saved names.
        device: The device of the networks. The default is a GPU if there is one.

    Returns:
        The zoo, with its networks in evaluation mode.

    Raises:
        AthenaError: If the zoo is missing, unfinished or damaged, or if `network` or one of `transforms` is missing or
            differs from the original.
    """
    directory = Path(path).expanduser()
    manifest = read_manifest(directory)
    custom_transforms = collect_custom_transforms(transforms)
    if manifest.wrapped is not None:
        undefended, networks = load_wrapped(directory, manifest, manifest.wrapped, network)
        members = [
            Member(restore_transform(record, custom_transforms, manifest.shape), member_network, name=record.name)
            for record, member_network in zip(manifest.members, networks, strict=True)
        ]
        detectors = load_detectors(directory, manifest)
        for module in (*members, *detectors):
            module.to(choose_device(device))
        return Zoo(members, undefended, manifest, directory, detectors=detectors)
    if manifest.untrained_names:
        raise AthenaError(
            f"{directory} still lacks {format_list(manifest.untrained_names)}. "
            "Run the same training command to finish it."
        )
    factory = _resolve_factory(directory, manifest, network)
    members_by_name = {}
    for record in manifest.networks:
        transform = restore_transform(record, custom_transforms, manifest.shape)
        members_by_name[record.name] = load_member(directory, manifest, record, transform, factory)
    detectors = load_detectors(directory, manifest)
    return assemble_zoo(manifest, members_by_name, detectors, directory, choose_device(device))


def assemble_zoo(
    manifest: Manifest,
    members_by_name: Mapping[str, Member],
    detectors: list[Detector],
    directory: Path | None,
    device: torch.device,
) -> Zoo:
    """Return the zoo of `manifest` on `device`. `members_by_name` has an entry for each of `manifest.networks`."""
    for module in (*members_by_name.values(), *detectors):
        module.to(device)
    baselines: dict[str, nn.Module] = {
        record.name: members_by_name[record.name].network for record in manifest.baselines
    }
    if manifest.baseline_settings:
        baselines[SMOOTHED] = Smoothed(baselines[SMOOTHED], manifest.baseline_settings.sigma)
    members = [members_by_name[record.name] for record in manifest.members]
    # Every removed option made a member depend on other members, or on the data of all partitions.
    if manifest.data and not manifest.removed_options:
        partitioning = f"{manifest.data.fingerprint} {manifest.training}"
        for member, record in zip(members, manifest.members, strict=True):
            if record.part is not None and not record.fitted:
                member.part = (partitioning, record.part)
    undefended = members_by_name[manifest.undefended.name].network if manifest.undefended else None
    return Zoo(members, undefended, manifest, directory, baselines, detectors)


def load_member(
    directory: Path, manifest: Manifest, record: MemberRecord, transform: Transform, factory: str | NetworkFactory
) -> Member:
    """Return the member of `record` on the CPU: `transform`, and a network from `factory` with the saved weights.

    Raises:
        DamagedWeightsError: If the weights file in `directory` is missing or damaged.
        AthenaError: If `factory` builds another network than the one that was trained.
    """
    with seeds.seeded(0, "placeholder weights"):
        network = create_member_network(factory, manifest.shape, len(manifest.classes))
    read_weights(directory, record, network)
    member = Member(transform, network, name=record.name).eval()
    if record.signature is not None:
        require_member_signature(member, manifest.shape, record.signature)
    return member


def collect_custom_transforms(transforms: SuppliedTransforms) -> dict[str, Transform]:
    """Return the user's own transformations among `transforms` by name, including the steps of compositions."""
    if isinstance(transforms, Mapping):
        functions: dict[str, Any] = {name: getattr(item, "function", item) for name, item in transforms.items()}
        return {name: CustomTransform(function, name) for name, function in functions.items()}
    steps = (step for item in transforms for step in resolve_transform(item).modules())
    return {step.name: step for step in steps if isinstance(step, CustomTransform)}


def restore_transform(record: MemberRecord, custom_transforms: Mapping[str, Transform], shape: Shape) -> Transform:
    """Rebuild the transformation of `record`, for images of `shape`.

    Raises:
        AthenaError: If it needs an entry of `custom_transforms` that is missing or differs from the original.
    """
    transform = resolve_transform(record.transform, custom_transforms)
    for step in transform.modules():
        if isinstance(step, CustomTransform):
            step.fit_batches(lambda: [torch.zeros(1, *shape)])
    if not is_same_spec(transform.spec, record.transform):
        raise AthenaError(f"The transformation supplied for {record.name} is not the one that it was trained with.")
    return transform


def is_same_spec(first: Any, second: Any, tolerance: float = 0) -> bool:
    """Return whether two transformation specs are equal, with floats within `tolerance`.

    The signatures of the user's own functions may always differ by the round-off between machines.
    """
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return all(is_same_spec(first[key], second[key], _SIGNATURE_TOLERANCE * (key == "signature")) for key in first)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return all(is_same_spec(left, right, tolerance) for left, right in zip(first, second, strict=True))
    if isinstance(first, float) and isinstance(second, float):
        return abs(first - second) <= tolerance
    return first == second


def _resolve_factory(directory: Path, manifest: Manifest, supplied_factory: Any) -> str | NetworkFactory:
    """Return the saved network's name, or `supplied_factory` if the zoo needs it and its layers are the saved ones."""
    name = manifest.network.name
    if manifest.network.layout is None:
        return name
    if supplied_factory is None:
        raise AthenaError(
            f"{directory} uses your own network, {name}. Supply it again: network=, or --network file.py:name."
        )
    if describe_network(supplied_factory, manifest.shape, len(manifest.classes)).layout != manifest.network.layout:
        raise AthenaError(f"The supplied network has other layers than {name}, which {directory} was trained with.")
    return supplied_factory
