"""A GPU adds the terms of some operations in another order each time, so a seed would not repeat."""

import numpy as np
import pytest
from helpers import splits
from simulated_device import DEVICE, Simulation, simulated_device

import rapf


@pytest.fixture
def unordered(monkeypatch):
    """Return the list of such operations that the simulated device has done."""
    found, check = [], Simulation._check

    def noting(self, name, args, given, target):
        if name.startswith(("index_add", "scatter_add", "scatter_reduce")) or (name == "bincount" and len(given) > 1):
            found.append(name)
        check(self, name, args, given, target)

    monkeypatch.setattr(Simulation, "_check", noting)
    return found


@pytest.mark.parametrize("method", ["auto", "gda", "ncm"])
def test_weighing_and_forgetting_rows_add_in_a_fixed_order(method, unordered):
    train, test = splits()
    halves = [
        rapf.cache_from_arrays(
            train.features[half::2], train.labels[half::2], test.features, test.labels, names=train.names
        )
        for half in (0, 1)
    ]
    with simulated_device() as simulation:
        weights = np.linspace(1, 2, len(train.labels))
        rapf.Estimator(method, device=str(DEVICE)).fit(train.features, train.labels, weights)
        classifier = rapf.Classifier(method=method, device=str(DEVICE))
        for half in halves:
            classifier.learn(half)
        classifier.forget(halves[0])
    assert simulation.operations
    assert not unordered
