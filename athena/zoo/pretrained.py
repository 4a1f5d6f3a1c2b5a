"""A timm or torchvision classifier as a member's network, with a new output layer for the user's classes."""

from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from athena.classifiers.adapters import NormalizedModel
from athena.classifiers.hubs import HUB_PREFIXES, load_hub_model
from athena.core.errors import AthenaError
from athena.core.image_io import Shape
from athena.networks import NetworkFactory, create_checked_network

_SMALL_IMAGE_SIDE = 64
_PHOTO_SIDE = 224
# With AdamW, scaling the logits multiplies the learning rate of the new layer, which has much further to move.
_LOGIT_SCALE = 10


class PretrainedNetwork(nn.Module):
    """A hub model that maps images [N,C,H,W] in [0,1], resized to its own input size, to logits [N,K].

    Args:
        name: "timm/NAME" or "torchvision/NAME".
        shape: The (channels, height, width) of the images.
        class_count: The number of classes K.
        pretrained: Whether to load the published weights, which may download them.

    Raises:
        AthenaError: If the model is unknown or unavailable, or the images have neither 1 channel nor the model's.
    """

    def __init__(self, name: str, shape: Shape, class_count: int, *, pretrained: bool) -> None:
        super().__init__()
        source = load_hub_model(name, pretrained=pretrained, require_head=False)
        self.input_shape = tuple(source.shape or shape)
        if shape[0] not in (1, self.input_shape[0]):
            raise AthenaError(f"{name} needs images with 1 or {self.input_shape[0]} channels, got {shape[0]}.")
        _replace_output_layer(source.model, class_count)
        self.backbone = NormalizedModel(source.model, source.mean, source.std)

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep the published batch normalization statistics, which small batches would distort."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        channel_count, *size = self.input_shape
        if list(images.shape[2:]) != size:
            images = functional.interpolate(images, size, mode="bilinear")
        return _LOGIT_SCALE * self.backbone(images.expand(-1, channel_count, -1, -1))


def is_pretrained_name(network: object) -> bool:
    """Return whether `network` names a timm or torchvision model."""
    return isinstance(network, str) and network.startswith(HUB_PREFIXES)


def get_max_image_side(network: object) -> int:
    """Return the side, in pixels, that larger photos are reduced to before `network` trains on them."""
    suits_photos = callable(network) or network == "resnet18" or is_pretrained_name(network)
    return _PHOTO_SIDE if suits_photos else _SMALL_IMAGE_SIDE


def create_member_network(
    network: str | NetworkFactory, shape: Shape, class_count: int, *, pretrained: bool = False
) -> nn.Module:
    """Create a member's untrained network.

    Args:
        network: A built-in name, a timm or torchvision name, a factory, or a scikit-learn classifier.
        shape: The (channels, height, width) of the images.
        class_count: The number of classes.
        pretrained: Whether a timm or torchvision model gets its published weights. Loading a zoo needs none.

    Returns:
        A module from images [N,C,H,W] in [0,1] to logits [N,K].

    Raises:
        AthenaError: If `network` is unknown, or doesn't fit `shape` and `class_count`.
    """
    if is_pretrained_name(network):
        return PretrainedNetwork(str(network), shape, class_count, pretrained=pretrained)
    return create_checked_network(network, shape, class_count)


def _replace_output_layer(model: Any, class_count: int) -> None:
    """Give `model` an output layer for `class_count` classes. It starts at zero, so that it disturbs no features."""
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(class_count)
        output_layers = model.get_classifier()
    else:  # torchvision has no such method, but registers the output layer last
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        name, layer = layers.popitem()
        input_count = layer.weight.shape[1]
        is_dense = isinstance(layer, nn.Linear)
        output_layers = nn.Linear(input_count, class_count) if is_dense else nn.Conv2d(input_count, class_count, 1)
        model.set_submodule(name, output_layers)
        model.aux_logits = False  # Inception would also return the old classes in training mode
    for layer in output_layers if isinstance(output_layers, tuple) else [output_layers]:
        layer.weight.data.zero_()
        if layer.bias is not None:
            layer.bias.data.fill_(1e-3)  # SqueezeNet applies a ReLU, which has no gradient at exactly zero
