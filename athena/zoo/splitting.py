"""Splitting a dataset into training partitions and a validation split."""

import hashlib
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from athena.core import seeds
from athena.data import Data
from athena.data.duplicates import group_duplicate_images


@dataclass(frozen=True)
class DataSplit:
    """Indices into a dataset.

    Attributes:
        partitions: The training indices of each partition. A zoo without partitions has one.
        validation_indices: The indices of the validation images.
    """

    partitions: list[Tensor]
    validation_indices: Tensor

    @classmethod
    def from_validation_mask(cls, is_validation: Tensor) -> Self:
        """Return the split whose one partition is all images that `is_validation` [N] does not flag."""
        return cls([(~is_validation).nonzero().flatten()], is_validation.nonzero().flatten())

    @property
    def training_indices(self) -> Tensor:
        """The indices of all partitions."""
        return torch.cat(self.partitions)


def split_by_class(data: Data, validation_fraction: float, seed: int) -> DataSplit:
    """Hold out the same fraction of each class, with all copies of an image on the same side.

    Args:
        data: The dataset.
        validation_fraction: The fraction of each class's distinct images to hold out. At most half of them are.
        seed: The seed of the choice.

    Returns:
        A split with one partition.
    """
    is_validation = torch.zeros(len(data), dtype=torch.bool)
    if not validation_fraction:
        return DataSplit.from_validation_mask(is_validation)
    group_indices = group_duplicate_images(data)
    with seeds.seeded(seed, "split"):
        shuffled_indices = torch.randperm(len(data))
    originals = shuffled_indices[group_indices[shuffled_indices] == shuffled_indices]
    labels = data.labels[originals]
    for class_indices in originals[labels.argsort(stable=True)].split(labels.bincount().tolist()):
        validation_count = min(round(len(class_indices) * validation_fraction), len(class_indices) // 2)
        is_validation[class_indices[:validation_count]] = True
    return DataSplit.from_validation_mask(is_validation[group_indices])


def split_by_hash(data: Data, partition_count: int, validation_fraction: float, seed: int) -> DataSplit:
    """Assign each image by a hash of its pixels, so that one sample affects one partition (Levine and Feizi 2021).

    Args:
        data: The dataset. Its order affects neither the partitions nor the order within them.
        partition_count: The number of partitions.
        validation_fraction: The probability with which an image is held out.
        seed: The salt of the hash.

    Returns:
        The split. A held-out image that is a re-encoded copy of a training image is on neither side.
    """
    labels = data.labels.tolist()
    digests = [hashlib.sha256(b"%d\0%b" % (seed, image)).digest() for image in data.iterate_canonical_bytes()]
    index_lists: list[list[int]] = [[] for _ in range(partition_count + 1)]
    for index in sorted(range(len(data)), key=lambda index: (digests[index], labels[index])):
        is_validation = int.from_bytes(digests[index][8:16]) < validation_fraction * 2**64
        index_lists[-1 if is_validation else int.from_bytes(digests[index][16:]) % partition_count].append(index)
    *partitions, validation_indices = (torch.tensor(indices, dtype=torch.long) for indices in index_lists)
    if len(validation_indices):
        # Moving such a copy to a partition would let one sample affect two.
        group_indices = group_duplicate_images(data)
        is_copy = torch.isin(group_indices[validation_indices], group_indices[torch.cat(partitions)])
        validation_indices = validation_indices[~is_copy]
    return DataSplit(partitions, validation_indices)
