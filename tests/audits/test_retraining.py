import pytest

import athena
from athena.audits.retraining import Retrainer
from tests.zoo.support import SMALL_DIGITS


@pytest.mark.parametrize("network", ["small-cnn", "mlp", "scatter-linear"])
def test_audits_train_with_the_settings_that_train_zoo_derives_from_the_same_arguments(network):
    arguments = {"transforms": ["clean"], "network": network, "epochs": 1, "progress": False}
    zoo = athena.train_zoo(SMALL_DIGITS[:20], **arguments)
    assert Retrainer.from_arguments([], **arguments).settings == zoo.manifest.training


def test_audits_fine_tune_a_pretrained_network_with_its_documented_defaults():
    settings = Retrainer.from_arguments(["clean"], network="timm/test_resnet").settings
    assert (settings.optimizer, settings.epochs, settings.batch_size, settings.learning_rate) == ("adamw", 5, 32, 3e-4)
