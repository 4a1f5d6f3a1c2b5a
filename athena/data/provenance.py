"""The record of the images that a defense was fitted on. Measuring it on those would inflate its accuracy."""

import base64
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor

from athena.core.errors import AthenaError
from athena.data.dataset import Data
from athena.data.perceptual_hashes import (
    HASH_WORDS,
    MATCH_DISTANCE,
    Hashes,
    choose_match_radii,
    compute_features,
    compute_hashes,
    find_matching_pairs,
)

Purpose = Literal["training", "calibration", "selection", "detector"]
"""What was fitted on an image. Fine-tuning is "training"."""

_DEGRADED_COPY_FRACTION = 0.05
_DEGRADED_MATCH_DISTANCE = 0.3


class HashedImages(BaseModel):
    """Perceptual hashes of images with one purpose and one match radius: sorted, concatenated and base64-encoded."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    purpose: Purpose
    radius: float = Field(ge=1e-3, allow_inf_nan=False)
    hashes: str = Field(repr=False)

    @field_validator("hashes")
    @classmethod
    def _validate_hashes(cls, text: str) -> str:
        _decode_hashes(text)
        return text


class DataProvenance(BaseModel):
    """The images that a defense was fitted on, each recognized by a perceptual hash that doesn't reveal it.

    Attributes:
        version: 3, or 2 for a record that began in a zoo of format 1 or 2. Such a record has no hashes of its first
            dataset, and recognizes it by `fingerprint` and `marks` alone.
        fingerprint: The hash of the first dataset's pixels and labels in their order.
        images: The first dataset's image count.
        validation: The indices of its validation images.
        marks: In version 2, an exact hash of each validation image.
        fitted: The hashes of all images that anything was fitted on.
    """

    model_config = ConfigDict(extra="forbid")

    version: Literal[2, 3] = 2
    fingerprint: str
    images: int
    validation: list[int] = Field(repr=False)
    marks: list[str] = Field(default=[], repr=False)
    fitted: list[HashedImages] = []

    @classmethod
    def from_split(cls, data: Data, validation_indices: Tensor, purpose: Purpose = "training") -> Self:
        """Record that all images of `data` but those at `validation_indices` were used for `purpose`."""
        return cls(
            version=3,
            fingerprint=data.compute_fingerprint(),
            images=len(data),
            validation=validation_indices.tolist(),
            fitted=_hash_images(data, validation_indices.tolist(), purpose),
        )

    def find_fitted_images(self, data: Data, *, training_only: bool = False) -> Tensor:
        """Flag the recorded images, whatever their order, labels, encoding and neighbors in `data`.

        Args:
            data: The images to look up.
            training_only: Ignore the images that only a selection, a calibration or a detector was fitted on.

        Returns:
            bool [N].
        """
        is_fitted = self._find_version_2_images(data) if self.version == 2 else np.zeros(len(data), bool)
        records = [record for record in self.fitted if record.purpose == "training" or not training_only]
        if records:
            is_fitted |= _match_images(data, records)
        return torch.from_numpy(is_fitted)

    def find_validation_images(self, data: Data) -> Tensor | None:
        """Flag the images of `data` that nothing was fitted on, or return None if that is all of them."""
        is_fitted = self.find_fitted_images(data)
        return ~is_fitted if is_fitted.any() else None

    def unseen(self, data: Data) -> Data:
        """Return the images of `data` that nothing was fitted on.

        Raises:
            AthenaError: If there is none.
        """
        return remove_fitted_images(data, self.find_fitted_images(data))

    def _find_version_2_images(self, data: Data) -> NDArray[np.bool_]:
        """Flag all but the validation images if `data` comes from the first dataset, and otherwise none."""
        if len(data) == self.images and data.compute_fingerprint() == self.fingerprint:
            return ~np.isin(np.arange(len(data)), self.validation)
        marks = set(self.marks)
        is_validation = np.array([mark in marks for mark in data.compute_image_hashes()] if marks else [], bool)
        # Another dataset may share a few images by chance. A copy of this one has about the validation fraction.
        is_copy = is_validation.sum() >= max(2, len(data) * len(marks) / max(1, self.images) / 4)
        return ~is_validation if is_copy else np.zeros(len(data), bool)


def extend_provenance(provenance: DataProvenance | None, data: Data, purpose: Purpose) -> DataProvenance:
    """Return a record of the images in `provenance`, which is not modified, and of all images of `data`.

    Args:
        provenance: The record so far, or None.
        data: The images that something was fitted on.
        purpose: What was fitted on them.
    """
    if provenance is None:
        return DataProvenance.from_split(data, torch.arange(0), purpose)
    added = [record for record in _hash_images(data, [], purpose) if record not in provenance.fitted]
    return provenance.model_copy(update={"fitted": [*provenance.fitted, *added]})


def remove_fitted_images(data: Data, is_fitted: Tensor) -> Data:
    """Return the images of `data` that `is_fitted` [N] doesn't flag.

    Raises:
        AthenaError: If it flags all of them.
    """
    if not is_fitted.any():
        return data
    if is_fitted.all():
        raise AthenaError(f"The defense was built on all of these {len(data)} images. Measure it on other images.")
    return data[~is_fitted]


def _match_images(data: Data, records: list[HashedImages]) -> NDArray[np.bool_]:
    """Flag the images of `data` that match a hash in `records`.

    If many match only barely, the dataset is a degraded copy, and other copies lie just beyond the match radius. The
    hashes that are still unmatched then get a wider radius.
    """
    features = compute_features(data)
    distances = np.ones(len(data))
    unmatched_hashes = []
    hash_count = 0
    for record in records:
        hashes = _decode_hashes(record.hashes)
        is_unmatched = np.ones(len(hashes), bool)
        for pairs in find_matching_pairs(compute_hashes(features, record.radius), hashes):
            distances[pairs.query_indices] = np.minimum(distances[pairs.query_indices], pairs.distances)
            is_unmatched[pairs.stored_indices] = False
        unmatched_hashes.append(hashes[is_unmatched])
        hash_count += len(hashes)
    is_match = distances <= MATCH_DISTANCE
    distant_match_count = (distances[is_match] > MATCH_DISTANCE / 2).sum()
    if distant_match_count >= max(5, _DEGRADED_COPY_FRACTION * min(len(data), hash_count)):
        pending_indices = np.flatnonzero(~is_match)
        for record, hashes in zip(records, unmatched_hashes, strict=True):
            queries = compute_hashes(features[pending_indices], record.radius)
            for pairs in find_matching_pairs(queries, hashes, _DEGRADED_MATCH_DISTANCE):
                is_match[pending_indices[pairs.query_indices]] = True
    return is_match


def _hash_images(data: Data, excluded_indices: list[int], purpose: Purpose) -> list[HashedImages]:
    """Hash `data` without `excluded_indices`. The radii come from all of it, as in `group_duplicate_images`."""
    features = compute_features(data)
    radii = np.delete(choose_match_radii(features, min(data.shape[1:])), excluded_indices)
    features = np.delete(features, excluded_indices, axis=0)
    records = []
    for radius in np.unique(radii)[::-1].tolist():
        hashes = np.unique(compute_hashes(features[radii == radius], radius), axis=0)
        records.append(HashedImages(purpose=purpose, radius=radius, hashes=base64.b64encode(hashes.tobytes()).decode()))
    return records


def _decode_hashes(text: str) -> Hashes:
    return np.frombuffer(base64.b64decode(text, validate=True), "<u8").reshape(-1, HASH_WORDS)
