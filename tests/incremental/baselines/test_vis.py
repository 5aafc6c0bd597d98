"""VIS follows its description."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import splits
from learners import new_learner, trained
from sklearn.linear_model import Ridge

import rapf
from rapf.cache.extras import Extra


def layered(rows, names=("cls12", "mean8", "cls6")):
    """Only the last of the layers tells the classes apart."""
    noise = np.random.default_rng(0).normal(size=(len(rows.labels), 2, 16))
    layers = np.concatenate([noise, rows.features[:, None]], axis=1).astype("f4")
    return replace(rows, extras={"layers": Extra.of(layers)}, layer_names=names)


def test_it_answers_as_ridge_on_targets_of_plus_and_minus_one():
    train, test = map(layered, splits(rows=40, noise=2))
    trainer = trained("vis", train)
    h, test_h = (trainer.learner._lift(torch.tensor(rows.layers)).double().numpy() for rows in (train, test))
    batch = Ridge(trainer.history[0]["lambda"] / 10, fit_intercept=False).fit(h, 2 * np.eye(6)[train.labels] - 1)
    assert len({task["lambda"] for task in trainer.history}) == 1
    assert np.array_equal(trainer.predict(test.features, test.layers), batch.predict(test_h).argmax(axis=1))


def test_the_mixer_brings_in_earlier_class_tokens_and_is_then_frozen():
    train, test = map(layered, splits(rows=100))
    accuracies = []
    for epochs in 0, 20:
        trainer = new_learner("vis", epochs=epochs)
        trainer.learn(train)
        accuracies.append(np.mean(trainer.predict(test.features, test.layers).numpy() == test.labels))
    assert trainer.learner.tokens.tolist() == [2, 0]
    assert accuracies[0] < 0.4 < 0.8 < accuracies[1]
    mixer = trainer.learner.up.clone()
    trainer.learn(train.select([0, 1]))
    assert torch.equal(trainer.learner.up, mixer)


def test_it_needs_class_tokens():
    train = splits()[0]
    with pytest.raises(rapf.RapfError, match="has no inner layers"):
        trained("vis", train)
    with pytest.raises(rapf.RapfError, match="--layers cls6,cls8,cls10,cls12"):
        trained("vis", layered(train, ("mean1", "mean2", "mean3")))
