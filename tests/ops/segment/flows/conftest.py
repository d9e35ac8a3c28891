from functools import partial

import pytest

import volproc as vp
from tests import networks


@pytest.fixture
def batches(random_weights, monkeypatch):
    """Puts `networks.climbing` in the network's place, in this process. It lists the shape of each batch."""
    shapes = []

    def forward(net, batch):
        shapes.append(tuple(batch.shape))
        return networks.climbing(net, batch)

    monkeypatch.setattr(networks.network_class(), "forward", forward)
    return shapes


@pytest.fixture
def cellpose(random_weights, batches):
    """Makes a model with that network, for images from `networks.hills`."""
    return partial(vp.Cellpose, random_weights, normalize=False, gpu=False)
