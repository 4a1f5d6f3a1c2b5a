"""Two rounds of masks against adversarial patches (PatchCleanser; Xiang, Mahloujifar and Mittal 2022)."""

from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from athena.core.errors import AthenaError
from athena.core.hardware import compute_batch_size, use_precision
from athena.core.image_io import Shape
from athena.core.inputs import as_images
from athena.core.models import ensure_finite_logits, promote_predicted_classes, use_eval_mode
from athena.ensemble.ensemble import Ensemble
from athena.ensemble.guarantees import Certificate, compute_patch_overlaps, stack_dependency_masks
from athena.ensemble.member import Member
from athena.transforms import Transform, get

_MASK_TRANSFORM = "mask_rectangles"
_MAX_PAIRS_PER_ROUND = 64


def build_patch_masks(shape: Shape, side: int, grid_size: int, fill: float | list[float] = 0.5) -> list[Transform]:
    """Return the smallest masks on a grid such that every square patch lies entirely inside one of them.

    Args:
        shape: The images' (channels, height, width).
        side: The side of the patch in pixels.
        grid_size: The number of masks along each axis, or fewer if the patch has fewer positions.
        fill: The value of masked pixels in [0,1], or one value for each channel.

    Returns:
        At most `grid_size` squared transformations.

    Raises:
        AthenaError: If `side` is 0, or not less than the shorter side of the image.
    """
    _, height, width = shape
    if not 0 < side < min(height, width):
        raise AthenaError(f"The patch side must be from 1 to {min(height, width) - 1} for these images, got {side}.")
    spans = product(_compute_spans(height, side, grid_size), _compute_spans(width, side, grid_size))
    return [
        get(_MASK_TRANSFORM, rectangles=[[top, left, mask_height, mask_width]], fill=fill, label=f"mask_{top}_{left}")
        for (top, mask_height), (left, mask_width) in spans
    ]


def _compute_spans(length: int, side: int, span_count: int) -> list[tuple[int, int]]:
    """Return the (start, length) of spans that share the patch's positions along an axis of `length` evenly."""
    position_count = length - side + 1
    boundaries = sorted({position_count * index // span_count for index in range(span_count + 1)})
    return [(start, end - start + side - 1) for start, end in pairwise(boundaries)]


class PatchCleanser(Ensemble):
    """An ensemble of masks in front of one network that decides by double masking.

    The members classify the image with one mask each, and the strategy picks a label. A member that disagrees overrules
    it only if its own label survives every second mask. `athena.wrap` builds one for a "patch" threat.

    The arguments are those of `Ensemble`. `forward` has the real decision as its argmax, and the gradient of the first
    round's softened vote.

    Raises:
        AthenaError: If the members are not "mask_rectangles" transformations with one fill in front of one network.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.require_mask_members()

    def require_mask_members(self) -> None:
        """Raise `AthenaError` unless the members are masks with one fill in front of one network."""
        first_member = self.members[0]
        for member in self.members:
            spec = member.transform.spec
            is_mask = type(member) is Member and spec["name"] == _MASK_TRANSFORM
            if not (is_mask and spec["fill"] == first_member.transform.spec["fill"]):
                raise AthenaError(f"Double masking needs {_MASK_TRANSFORM} members with one fill, got {member.name}.")
            if member.network is not first_member.network:
                raise AthenaError(f"Double masking needs one network for all members, but {member.name} has its own.")

    def forward(self, images: object) -> Tensor:
        """Return finite log-scores [N,K] whose argmax is the decision of both rounds."""
        batch = as_images(images, shape=self.shape)
        return self._compute_scores(batch, self.member_logits(batch))

    def require_coverage(self, shape: Shape, side: int) -> None:
        """Raise `AthenaError` unless every patch of `side` pixels in an image of `shape` is inside some mask."""
        if compute_patch_overlaps(stack_dependency_masks(self.members, shape), side).all(0).any():
            raise AthenaError(
                f"No mask covers some positions of a patch of {side} pixels. "
                f'Wrap the model with threat=Threat("patch", {side}).'
            )

    @torch.no_grad()
    def certify_batch(self, images: Tensor, side: int) -> Certificate:
        """Certify validated `images` [N,C,H,W] against patches of `side` pixels, which the masks must cover.

        An image is certified if all pairs of masks give one label. A patch is hidden by some mask, whose member then
        has that label under every second mask, while any member with another label loses it under that mask.
        """
        logits = self.member_logits(images)
        labels = self._run_second_round(images, logits)
        is_certified = (logits.argmax(2) == labels).all(0)
        image_indices = is_certified.nonzero()[:, 0]
        mask_pairs = torch.triu_indices(len(self.members), len(self.members), 1, device=images.device).T
        margins = -logits[:, image_indices].topk(2).values.diff()[..., 0]
        # Two masks that each lower the margin are the likeliest to change the label together.
        ordered_pairs = mask_pairs[margins.T[:, mask_pairs].sum(2).argsort(1)]
        is_certified[image_indices] = self._is_unanimous(images, image_indices, ordered_pairs, labels[image_indices])
        return Certificate(labels, is_certified * side, required_radius=side)

    def _compute_details(self, images: Tensor) -> Tensor:
        """Return the columns [N,2+K] (label, agreement, scores) for validated `images`, from one first round."""
        logits = self.member_logits(images)
        scores = self._compute_scores(images, logits)
        agreement = self.weights @ (logits.argmax(2) == scores.argmax(1)).float()
        return torch.column_stack([self.apply_detectors(scores.argmax(1), images, logits), agreement, scores])

    def _compute_scores(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return the result [N,K] of `forward`, given the first round's `logits` [M,N,K] for `images`."""
        scores = self.get_strategy().soften(logits, self.weights.to(logits.device))
        return promote_predicted_classes(scores, self._run_second_round(images, logits)).log_softmax(1)

    @torch.no_grad()
    def _run_second_round(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return the labels [N] of both rounds, given the first round's `logits` [M,N,K] for `images`."""
        labels = self.get_strategy().decide(logits, self.weights.to(logits.device))
        member_labels = logits.argmax(2)
        image_indices, member_indices = (member_labels != labels).T.nonzero().T
        minority_labels = member_labels[member_indices, image_indices]
        # The masks under which a minority label scores lowest are the likeliest to refute it.
        second_masks = logits.log_softmax(2)[:, image_indices, minority_labels].T.argsort(1)
        ordered_pairs = torch.stack([member_indices[:, None].expand_as(second_masks), second_masks], 2)
        is_upheld = self._is_unanimous(images, image_indices, ordered_pairs, minority_labels)
        # Upheld members of one image agree, as each pair of them shares a two-mask prediction.
        return labels.index_put((image_indices[is_upheld],), minority_labels[is_upheld])

    def _is_unanimous(self, images: Tensor, image_indices: Tensor, mask_pairs: Tensor, labels: Tensor) -> Tensor:
        """Return whether each image keeps its label under all of its pairs of masks, stopping at a counterexample.

        Args:
            images: The images [N,C,H,W].
            image_indices: The image [R] of each query.
            mask_pairs: The member indices [R,P,2] of each query's pairs, in the order in which to try them.
            labels: The expected label [R] of each query.
        """
        is_unanimous = torch.ones_like(labels, dtype=torch.bool)
        visible_masks = stack_dependency_masks(self.members, images.shape[1:]).to(self.weights.device)
        start = 0
        while start < mask_pairs.shape[1] and is_unanimous.any():
            pair_count = min(max(1, start), _MAX_PAIRS_PER_ROUND)
            open_indices = is_unanimous.nonzero()[:, 0]
            pairs = mask_pairs[open_indices, start : start + pair_count]
            repeated_indices = image_indices[open_indices].repeat_interleave(pairs.shape[1])
            predictions = self._predict_masked(images, repeated_indices, pairs.flatten(0, 1), visible_masks)
            is_unanimous[open_indices] = (predictions.view(pairs.shape[:2]) == labels[open_indices, None]).all(1)
            start += pair_count
        return is_unanimous

    def _predict_masked(self, images: Tensor, image_indices: Tensor, pairs: Tensor, visible_masks: Tensor) -> Tensor:
        """Return the network's labels [R] for `images[image_indices]` under both masks of `pairs` [R,2]."""
        device = visible_masks.device
        member = self.members[0]
        fill = torch.tensor(member.transform.spec["fill"], dtype=torch.float32, device=device).view(-1, 1, 1)
        batch_size = compute_batch_size("network", images[:1].to(device))
        labels = []
        with use_eval_mode(self), use_precision(device, use_bfloat16=False):
            for batch_indices, batch_pairs in zip(
                image_indices.split(batch_size), pairs.split(batch_size), strict=True
            ):
                is_visible = visible_masks[batch_pairs.to(device)].all(1, keepdim=True)
                masked_images = torch.where(is_visible, images[batch_indices].to(device), fill)
                labels.append(ensure_finite_logits(member.classify(masked_images)).argmax(1))
        return torch.cat(labels).to(images.device)
