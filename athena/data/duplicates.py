"""Grouping the copies of an image within one dataset."""

import numpy as np
import torch
from torch import Tensor

from athena.data.dataset import Data
from athena.data.perceptual_hashes import (
    Indices,
    choose_match_radii,
    compute_features,
    compute_hashes,
    find_matching_pairs,
)


def group_duplicate_images(data: Data) -> Tensor:
    """Group the images that are copies of each other, exactly or after re-encoding.

    A split that keeps each group on one side has no validation image that `DataProvenance` takes for a training image.

    Args:
        data: The images. Their labels are ignored.

    Returns:
        int64 [N]: for each image, the index of the first image of its group.
    """
    features = compute_features(data)
    radii = choose_match_radii(features, min(data.shape[1:]))
    groups = np.arange(len(data))
    for radius in np.unique(radii):
        hashes = compute_hashes(features, radius)
        candidates = np.flatnonzero(radii == radius)
        for pairs in find_matching_pairs(hashes, hashes[candidates]):
            groups = _merge_groups(groups, pairs.query_indices, candidates[pairs.stored_indices])
    return torch.from_numpy(groups)


def _merge_groups(groups: Indices, first_indices: Indices, second_indices: Indices) -> Indices:
    """Return `groups` with the groups of each pair of images merged under their lowest index."""
    while (is_split := groups[first_indices] != groups[second_indices]).any():
        pairs = np.stack([groups[first_indices[is_split]], groups[second_indices[is_split]]])
        np.minimum.at(groups, pairs.max(0), pairs.min(0))
        while (groups != groups[groups]).any():
            groups = groups[groups]
    return groups
