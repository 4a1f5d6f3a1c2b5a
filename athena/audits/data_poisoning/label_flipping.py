"""Label-flipping attacks."""

import torch

from athena.attacks.criterion import gather_class_scores
from athena.classifiers import Classifier
from athena.data import Data


def flip_labels(data: Data, fraction: float, guide: Classifier | None = None) -> Data:
    """Return a copy of the data in which some labels are wrong.

    Args:
        data: The clean data.
        fraction: The fraction of the labels to change.
        guide: If given, the images on which it is most confident get their least likely label. Otherwise random images
            get a random other label.
    """
    labels = data.labels.clone()
    flip_count = max(1, round(fraction * len(data)))
    if guide is None:
        indices = torch.randperm(len(data))[:flip_count]
        labels[indices] = (labels[indices] + torch.randint(1, len(data.classes), indices.shape)) % len(data.classes)
    else:
        with torch.no_grad():
            scores = torch.cat([guide(images) for images in data.iterate_batches(1024)])
        indices = gather_class_scores(scores, labels).argsort(descending=True, stable=True)[:flip_count]
        labels[indices] = scores.scatter(1, labels[:, None], torch.inf)[indices].argmin(1)
    return Data(data.pixels, labels, data.classes)
