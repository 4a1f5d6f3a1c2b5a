"""A member of an ensemble, which the paper calls a weak defense."""

from torch import Tensor, nn

from athena.classifiers import Classifier
from athena.core.errors import AthenaError
from athena.core.models import LogitReader
from athena.ensemble.overrides import is_unmodified
from athena.transforms import TransformLike, resolve_transform


class Member(nn.Module):
    """A transformation and the network that classifies its output. Members may share a network.

    Args:
        transform: A catalog name, a `Transform`, or a function or module over images [N,C,H,W].
        network: A module from transformed images to class scores [N,K].
        name: The name in reports. The default is the transformation's.

    Attributes:
        part: In a partitioned zoo, the identifier of the partitioning and the index of this member's partition.

    Raises:
        AthenaError: If `network` is not a module, or `transform` is unknown.
    """

    part: tuple[str, int] | None = None

    def __init__(self, transform: TransformLike, network: nn.Module, *, name: str | None = None) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise AthenaError(f"network must be an nn.Module, got {type(network).__name__}.")
        self.transform = resolve_transform(transform)
        self.network = network
        self.name = name or self.transform.name
        self._read_logits = LogitReader()

    def forward(self, images: Tensor) -> Tensor:
        """Return logits [N,K] for float32 `images` [N,C,H,W] in [0,1]."""
        return self.classify(self.transform.run(images))

    def classify(self, transformed_images: Tensor) -> Tensor:
        """Return logits [N,K] for `transformed_images` [N,C,H,W], the output of the transformation."""
        return compute_network_logits(self.network, self._read_logits, transformed_images)


def compute_network_logits(network: nn.Module, read_logits: LogitReader, images: Tensor) -> Tensor:
    """Return the logits [N,K] of `network` for validated `images`, using its reader `read_logits` if it needs one."""
    network_class = type(network)
    if hasattr(network_class, "compute_logits") and isinstance(network, Classifier):
        # A classifier's `forward` validates the images again, which synchronizes. An override must still run.
        forward_class = next(base for base in network_class.__mro__ if "forward" in vars(base))
        if "compute_logits" in vars(forward_class) and is_unmodified(network, network_class):
            return network_class.compute_logits(network, images)
    return read_logits(network, images)
