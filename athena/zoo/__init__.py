"""Training, saving and loading zoos of weak defenses."""

from athena.zoo.building import train_zoo
from athena.zoo.loading import load_zoo
from athena.zoo.zoo import Zoo

__all__ = ["Zoo", "load_zoo", "train_zoo"]
