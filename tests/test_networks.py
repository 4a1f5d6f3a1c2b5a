import pytest

from athena import AthenaError
from athena.networks import NETWORKS, build_network
from athena.networks.convolutional import ShakeBlock
from tests.support import build_linear_classifier, generate_images


@pytest.mark.parametrize("shape", [(1, 3, 3), (2, 17, 30), (3, 70, 90)])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_accepts_any_image_shape(name, shape):
    assert build_network(name, shape, 5)(generate_images(2, *shape)).shape == (2, 5)


@pytest.mark.parametrize(
    ("name", "side", "class_count", "million_parameters"),
    [
        ("resnet18", 224, 1000, 11.7),
        ("wrn-16-8", 32, 10, 11.0),
        ("wrn-28-10", 32, 100, 36.5),
        ("shake-shake-26", 32, 100, 26.3),
    ],
)
def test_large_networks_have_their_published_size_and_finite_gradients(name, side, class_count, million_parameters):
    network = build_network(name, (3, side, side), class_count)
    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(
        million_parameters, abs=0.1
    )
    network(generate_images(2, 3, 16, 16)).square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in network.parameters())


def test_shake_shake_is_randomized_only_in_training_mode():
    block = ShakeBlock(4, 4, 1)
    features = generate_images(3, 4, 5, 5)
    assert not block(features).equal(block(features)) and block.eval()(features).equal(block(features))


@pytest.mark.parametrize("network", ["resnet", build_linear_classifier(), lambda shape: None, lambda: 3])
def test_an_unknown_name_or_invalid_factory_is_an_error(network):
    with pytest.raises(AthenaError, match="network"):
        build_network(network, (1, 6, 6), 2)
