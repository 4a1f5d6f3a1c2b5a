"""Eager execution of members. Nothing is cached, so a change to a network takes effect at once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, split_batch
from athena.ensemble.member import Member
from athena.ensemble.overrides import is_unmodified
from athena.networks.scattering import ScatterLinear
from athena.transforms.builtin import BuiltinTransform


def run_members(members: Sequence[Member], images: Tensor) -> Tensor:
    """Return logits [M,N,K] of `members` for a validated batch, in the caller's mode and precision.

    Raises:
        AthenaError: If the members differ in their number of classes.
    """
    logits_by_index: dict[int, Tensor] = {}
    for indices in group_members(members, images):
        logits_by_index |= zip(indices, run_group([members[index] for index in indices], images), strict=True)
    return stack_logits(members, logits_by_index)


def stack_logits(members: Sequence[Member], logits_by_index: dict[int, Tensor]) -> Tensor:
    """Return `logits_by_index`, which has logits [N,K] for the index of each of `members`, as [M,N,K]."""
    logits = [logits_by_index[index] for index in range(len(members))]
    require_same_class_count(members, [member_logits.shape[1] for member_logits in logits])
    return torch.stack(logits)


def group_members(members: Sequence[Member], images: Tensor) -> Iterator[list[int]]:
    """Yield the indices of `members` that run together on `images`, because they share features or a network."""
    indices_by_features: dict[str, list[int]] = defaultdict(list)
    indices_by_network: dict[Hashable, list[int]] = defaultdict(list)
    for index, member in enumerate(members):
        if not is_unmodified(member, Member):
            yield [index]
        elif has_fixed_features(member):
            indices_by_features[str(member.transform.spec | {"label": None})].append(index)
        else:
            indices_by_network[id(member.network)].append(index)
    yield from indices_by_features.values()
    group_size = 1 if torch.compiler.is_exporting() else max(1, compute_batch_size("network", images) // len(images))
    for indices in indices_by_network.values():
        yield from (indices[start : start + group_size] for start in range(0, len(indices), group_size))


def run_group(group: Sequence[Member], images: Tensor) -> Sequence[Tensor]:
    """Return logits [N,K] on `images` for each member of a `group` from `group_members`."""
    first_member = group[0]
    if not is_unmodified(first_member, Member):
        return [torch.cat([first_member(batch) for batch in split_batch("network", images)])]
    if has_fixed_features(first_member):
        networks: list[Any] = [member.network for member in group]
        batches = split_batch("network", first_member.transform.run(images))
        features = torch.cat([networks[0].front(batch) for batch in batches])
        return [network.head(features).float() for network in networks]
    batches = split_batch("network", _concatenate([member.transform.run(images) for member in group]))
    logits = _concatenate([first_member.classify(batch) for batch in batches])
    return logits.chunk(len(group)) if len(group) > 1 else [logits]


def require_same_class_count(members: Sequence[Member], class_counts: list[int]) -> None:
    """Raise `AthenaError` unless `class_counts`, one for each of `members`, are all equal."""
    if len(set(class_counts)) > 1:
        details = ", ".join(f"{member.name} has {count}" for member, count in zip(members, class_counts, strict=True))
        raise AthenaError(f"All members must have the same number of classes, but {details}.")


def has_fixed_features(member: Member) -> bool:
    """Return whether the input of the last layer of `member` is determined by its transformation's spec alone."""
    is_deterministic = isinstance(member.transform, BuiltinTransform) and not member.transform.is_randomized
    return is_deterministic and is_unmodified(member.network, ScatterLinear)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Return `torch.cat(tensors)`, without a copy for a single tensor."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
