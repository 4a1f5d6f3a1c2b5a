"""Finding private images among those that are declared public."""

import torch
from torch import Tensor

from athena.core.errors import AthenaError, format_list
from athena.data import Data
from athena.data.provenance import extend_provenance

# Independent samples of simple images match by chance: 0.3% of MNIST's test set matches its training set, at a root
# mean square distance of at least 7.5/255. JPEG at quality 75 moves those images by at most 6.7/255.
_MAX_CHANCE_FRACTION = 0.02
_MAX_CHANCE_COUNT = 2
_MAX_COPY_DISTANCE = 7 / 255


def find_copies(data: Data, reference: Data) -> Tensor:
    """Flag the images of `data` that are exact or re-encoded copies of images in `reference`.

    Args:
        data: The images to look up.
        reference: Images of the same shape.

    Returns:
        bool [N]. If more perceptual hashes match than chance explains, every match is flagged. Otherwise only those
        whose pixels also match.
    """
    is_match = extend_provenance(None, reference, "training").find_fitted_images(data)
    if not is_match.any() or is_match.sum() > max(_MAX_CHANCE_COUNT, _MAX_CHANCE_FRACTION * len(data)):
        return is_match
    candidates = data[is_match].images.flatten(1)
    distances = [torch.cdist(candidates, images.flatten(1)).amin(1) for images in reference.iterate_batches(256)]
    is_close = torch.stack(distances).amin(0) <= _MAX_COPY_DISTANCE * candidates.shape[1] ** 0.5
    return is_match.masked_scatter(is_match, is_close)


def require_disjoint(private: Data, public: Data) -> None:
    """Raise `AthenaError` if `public` has a copy of an image in `private`."""
    copy_indices = find_copies(public, private).nonzero().flatten().tolist()
    if copy_indices:
        raise AthenaError(
            f"{len(copy_indices)} public images are copies of private ones (indices {format_list(copy_indices)}), and "
            "the student would train on them without noise. Remove each from the set that it does not belong to; "
            "athena.privacy.find_copies flags them."
        )
