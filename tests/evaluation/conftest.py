import pytest
import torch
from torch import nn

import athena


@pytest.fixture(scope="session")
def mlp():
    """A small network for the digits, on which a whole evaluation takes under a second."""
    train = athena.load_data("digits")
    with athena.seeded(0):
        network = nn.Sequential(
            nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10)
        )
        optimizer = torch.optim.Adam(network.parameters(), 0.01)
        for indices in torch.randint(len(train), (200, 128)):
            nn.functional.cross_entropy(network(train.images[indices]), train.labels[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return network.eval()
