"""The built-in networks. Each takes images in [0,1] and returns logits."""

from athena.networks.catalog import NETWORKS, NetworkFactory, build_network, create_checked_network
from athena.networks.convolutional import small_cnn

__all__ = ["NETWORKS", "NetworkFactory", "build_network", "create_checked_network", "small_cnn"]
