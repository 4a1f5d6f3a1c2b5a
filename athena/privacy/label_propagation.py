"""Semi-supervised labeling of public images from a few noisy labels. Nothing here reads private data."""

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_argmin
from sklearn.neighbors import kneighbors_graph
from torch import Tensor

from athena.data import Data
from athena.networks.scattering import Scattering
from athena.transforms import Transform
from athena.zoo.secure_noise import Float64Array

Labels = NDArray[np.int64]

_MAX_FEATURES = 60
_NEIGHBOR_COUNT = 8
_ITERATION_COUNT = 60


@torch.no_grad()
def compute_features(data: Data, transform: Transform) -> Float64Array:
    """Return the principal components [N,F] of the scattering features of the images of `data` after `transform`."""
    scattering = Scattering()
    features = torch.cat([scattering(transform.run(images)) for images in data.iterate_batches(128)]).numpy()
    return PCA(min(_MAX_FEATURES, *features.shape), random_state=0).fit_transform(features)


def select_representatives(features: Float64Array, cluster_count: int) -> Tensor:
    """Return the indices of the rows of `features` [N,F] nearest to `cluster_count` k-means centers, shuffled."""
    centers = KMeans(cluster_count, n_init=1, random_state=0).fit(features).cluster_centers_
    indices = torch.from_numpy(np.unique(pairwise_distances_argmin(centers, features)))
    return indices[torch.randperm(len(indices))]


def propagate_labels(features: Float64Array, noisy_labels: Labels, class_count: int) -> Labels:
    """Label every image by Poisson learning on the nearest-neighbor graph (Calder et al. 2020).

    A labeled image is a source and not a fixed value, so its neighbors can override a wrong label.

    Args:
        features: The images' features [N,F].
        noisy_labels: Labels [N], with -1 for an unlabeled image.
        class_count: The number of classes.

    Returns:
        Labels [N].
    """
    adjacency = kneighbors_graph(features, min(_NEIGHBOR_COUNT, len(features) - 1))
    adjacency = (adjacency + adjacency.T) / 2
    degrees = np.asarray(adjacency.sum(1)).reshape(-1, 1)
    sources = (noisy_labels[:, None] == np.arange(class_count)).astype(float)
    sources[noisy_labels >= 0] -= sources[noisy_labels >= 0].mean(0)
    class_scores = np.zeros_like(sources)
    for _ in range(_ITERATION_COUNT):
        class_scores = (adjacency @ class_scores + sources) / degrees
    return class_scores.argmax(1)
