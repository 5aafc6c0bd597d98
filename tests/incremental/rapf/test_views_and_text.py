"""RAPF on augmented views, and with text features of a subclass's own."""

import numpy as np
import pytest
import torch
from helpers import blobs
from torch.nn.functional import normalize

import rapf
from rapf import RapfError

QUICK = {"epochs": 4, "replay": 40, "increment": 3, "precision": "float32", "save": False}


@pytest.fixture
def cache():
    arrays = blobs()
    return rapf.cache_from_arrays(**arrays, train_views=arrays["train_x"][:, None] + [[10.0], [20.0], [30.0]])


def learned(cache, method=rapf.RAPF, **params):
    seen = []
    rapf.run(cache, method=method, on_task=lambda learner, _: seen.append(learner), **QUICK | params)
    return seen[-1]


class Watched(rapf.RAPF):
    def loss(self, batch):
        vars(self).setdefault("shifts", []).extend((batch.x[~batch.replayed].mean(1) / 10).round().tolist())
        return super().loss(batch)


@pytest.mark.parametrize(("views", "kinds"), [(0, 1), (2, 3), ("all", 4)])
def test_an_epoch_takes_each_image_once_plain_or_as_one_of_its_views(cache, views, kinds):
    learner = learned(cache, Watched, views=views)
    assert len(learner.shifts) == QUICK["epochs"] * 120
    assert np.bincount(np.array(learner.shifts, int)) / len(learner.shifts) == pytest.approx(
        [1 / kinds] * kinds, abs=0.07
    )
    assert max(gaussian.mean.mean() for gaussian in learner.gaussians) < 3  # replay is of the plain rows


def test_the_accelerator_trains_on_the_same_views_as_the_definition(cache):
    fast, slow, plain = learned(cache, views=2), learned(cache, Watched, views=2), learned(cache)
    assert fast.learns_together and not slow.learns_together
    assert torch.allclose(fast.adapter.weight, slow.adapter.weight, atol=1e-4)
    assert not torch.allclose(fast.adapter.weight, plain.adapter.weight, atol=1e-3)


def test_settings_that_differ_in_views_share_no_rows(cache):
    def losses(views):
        results = rapf.sweep(cache, views=views, epochs=4, increment=3, validation=0.2, workers=1, runs_dir=str(views))
        return {each.runs[0].params["views"]: each.runs[0].tasks[-1]["loss"] for each in results.summaries}

    together = losses([0, 3])
    assert together == losses(0) | losses(3)
    assert together[0] != together[3]


def test_more_views_than_the_cache_has_are_refused(cache):
    with pytest.raises(RapfError, match="more than the cache's 3"):
        learned(cache, views=4)


def test_a_subclass_trains_towards_its_own_text_on_the_accelerator():
    class Shifted(rapf.RAPF):
        def make_text(self, task):
            return 3 * task.text.roll(1, dims=1).numpy()

    arrays = blobs()
    own = learned(rapf.cache_from_arrays(**arrays), Shifted, start="random", lr=0.01, alpha=1)
    shifted = rapf.cache_from_arrays(**arrays | {"text": np.roll(arrays["text"], 1, axis=1)})
    stock = learned(shifted, start="random", lr=0.01, alpha=1)
    assert own.learns_together
    assert torch.allclose(own.text, normalize(stock.text), atol=1e-6)
    assert torch.allclose(own.adapter.weight, stock.adapter.weight, atol=1e-4)


@pytest.mark.parametrize("spoil", [lambda text: text[1:], lambda text: text[:, None], torch.zeros_like])
def test_text_of_a_wrong_shape_is_refused(cache, spoil):
    class Wrong(rapf.RAPF):
        def make_text(self, task):
            return spoil(task.text)

    with pytest.raises(RapfError, match="a text feature for each of the task's 3 classes"):
        learned(cache, Wrong)


@pytest.mark.parametrize("replay", [0, 20])
@pytest.mark.parametrize("views", [0, 2])
def test_the_previous_adapter_sees_each_epochs_own_rows(cache, views, replay):
    class Distilling(rapf.RAPF):
        def loss(self, batch):
            if self.previous is not None:
                torch.testing.assert_close(self.previous(batch.x), batch.x @ self.previous.weight.T)
                self.checked = True
            return super().loss(batch)

    assert learned(cache, Distilling, views=views, replay=replay).checked
