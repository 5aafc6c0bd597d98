"""Each baseline against scikit-learn, or against its formula computed plainly on all rows at once."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import shared, splits
from learners import new_learner, trained
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from torch.testing import assert_close

import rapf
from rapf import RapfError
from rapf.cache.catalog import SAMPLE
from rapf.incremental import ridge
from rapf.incremental.baselines import proof, ranpac, tuning
from rapf.incremental.baselines.gda import left_out_discriminants
from rapf.incremental.baselines.proof import fused_products
from rapf.incremental.methods import find_method
from rapf.incremental.ridge import projection
from rapf.incremental.statistics import add_rows, herd, pooled_covariance
from rapf.incremental.trainer import Trainer


@pytest.fixture(scope="module")
def sample():
    """The bundled Fashion-MNIST features, with 100 training rows a class or so."""
    cache = rapf.load_cache(SAMPLE)
    rows = np.random.default_rng(0).permutation(len(cache.train.labels))[:1000]
    train = replace(cache.train, features=cache.train.features[rows].astype("f8"), labels=cache.train.labels[rows])
    return train, replace(cache.test, features=cache.test.features.astype("f8"))


def in_tasks(method, train, **params):
    trainer = new_learner(method, **params)
    for first in range(0, len(train.ids), 2):
        trainer.learn(train.select([first, first + 1]))
    return trainer


def class_means(x, labels):
    return np.stack([x[labels == c].mean(axis=0) for c in range(labels.max() + 1)])


def centred(scores):
    """A constant added to a row changes neither its class nor its softmax."""
    scores = np.asarray(scores)
    return scores - scores.mean(axis=1, keepdims=True)


def test_ncm_is_the_cosine_to_scikit_learns_centroids(sample):
    train, test = sample
    expected = cosine_similarity(test.features, NearestCentroid().fit(train.features, train.labels).centroids_)
    assert np.allclose(in_tasks("ncm", train).scores(test.features), expected, atol=1e-5)


def test_zero_shot_needs_a_shared_space():
    train, _ = splits()
    with pytest.raises(RapfError, match="share a space"):
        trained("zero-shot", replace(train, backbone=replace(train.backbone, aligned=False)))


@pytest.mark.parametrize("aligned", [True, False])
def test_gda_is_its_formula_on_all_rows(sample, aligned):
    train, test = splits() if aligned else sample
    u, queries = normalize(train.features.astype("f8")), normalize(test.features)
    means = class_means(u, train.labels)
    scatter = (u - means[train.labels]).T @ (u - means[train.labels])
    precision = len(scatter) * np.linalg.inv(scatter + scatter.trace() / (len(u) - 1) * np.eye(len(scatter)))
    expected = 0.3 * (queries @ precision @ means.T - (means @ precision * means).sum(axis=1) / 2)
    if aligned:
        expected += 100 * queries @ normalize(train.text).T
    assert np.allclose(centred(in_tasks("gda", train, a=0.3).scores(test.features)), centred(expected), atol=1e-3)


def test_the_a_that_gda_records_gives_its_predictions():
    train, test = splits(noise=2)
    chosen = trained("gda", train)
    given = trained("gda", train, a=chosen.history[-1]["a"])
    assert_close(
        given.scores(test.features) * chosen.learner.weights[0], chosen.scores(test.features), atol=1e-3, rtol=0
    )


def test_gda_gives_little_weight_to_text_that_misleads():
    train, _ = splits(noise=2)
    honest, misled = (trained("gda", replace(train, text=text)) for text in (train.text, train.text[::-1].copy()))
    assert misled.history[-1]["a"] > 8 * honest.history[-1]["a"]


def test_left_out_discriminants_are_those_of_a_fit_without_the_row():
    train, _ = splits(rows=4)
    learner, u, labels = trained("gda", train).learner, normalize(train.features), train.labels
    found = left_out_discriminants(
        torch.as_tensor(u), torch.as_tensor(labels), learner.counts, learner.means, learner.scatter
    )
    covariance, factor = pooled_covariance(learner.counts, learner.scatter)
    shrinkage = (covariance - factor * learner.scatter).numpy()
    for row in range(len(u)):
        rest, rest_labels = np.delete(u, row, axis=0), np.delete(labels, row)
        means = class_means(rest, rest_labels)
        precision = np.linalg.inv(factor * (rest - means[rest_labels]).T @ (rest - means[rest_labels]) + shrinkage)
        assert np.allclose(found[row], -((u[row] - means) @ precision * (u[row] - means)).sum(axis=1) / 2, rtol=1e-3)


def test_a_weighted_row_is_left_out_with_all_its_weight():
    train, _ = splits(rows=4)
    u, labels = torch.as_tensor(normalize(train.features)), torch.as_tensor(train.labels)
    weights, nothing = torch.linspace(0.2, 3, len(u)), torch.empty(0)
    counts, means, deviations = add_rows(nothing, nothing, u, labels, weights)
    scatter = deviations.T @ deviations
    found = left_out_discriminants(u, labels, counts, means, scatter, weights)
    covariance, factor = pooled_covariance(counts, scatter)
    for row in 0, len(u) - 1:
        _, means, rest = add_rows(nothing, nothing, u, labels, weights * (torch.arange(len(u)) != row))
        precision = torch.linalg.inv(covariance + factor * (rest.T @ rest - scatter))
        assert np.allclose(found[row], -((u[row] - means) @ precision * (u[row] - means)).sum(dim=1) / 2, rtol=1e-3)


@pytest.mark.parametrize(("a1", "a2"), [(1, 0), (10, 10)])
@pytest.mark.parametrize("rows", [4, 40])
def test_fecam_is_the_mahalanobis_distance_under_each_correlation_matrix(a1, a2, rows):
    train, test = splits(rows=rows)
    u, queries, identity, expected = normalize(train.features), normalize(test.features), np.eye(16), []
    for c in range(6):
        covariance = np.cov(u[train.labels == c].T)
        on, off = covariance.diagonal().mean(), covariance[identity == 0].mean()
        shrunk = covariance + a1 * on * identity + a2 * off * (1 - identity)
        correlation = shrunk / np.sqrt(np.outer(shrunk.diagonal(), shrunk.diagonal()))
        offsets = queries - u[train.labels == c].mean(axis=0)
        expected.append(-(offsets @ np.linalg.inv(correlation) * offsets).sum(axis=1))
    assert np.allclose(trained("fecam", train, a1=a1, a2=a2).scores(test.features).T, expected, rtol=2e-3)


def test_fecam_keeps_no_more_numbers_than_a_small_class_has():
    assert trained("fecam", splits(rows=4, width=512)[0]).learner.factors.shape == (24, 512)


@pytest.mark.parametrize("columns", [100, 1100, 2000], ids=["primal", "dual, then primal", "dual"])
def test_ranpac_is_scikit_learns_ridge_on_all_rows(sample, columns):
    train, test = sample
    trainer = in_tasks("ranpac", train, columns=columns)
    random = projection(0, train.features.shape[1], columns, torch.device("cpu")).numpy()
    alpha = trainer.history[-1]["ridge"] * np.square(train.features).sum(axis=1).mean()
    batch = Ridge(alpha, fit_intercept=False).fit(np.maximum(train.features @ random, 0), np.eye(10)[train.labels])
    expected = batch.predict(np.maximum(test.features @ random, 0))
    assert np.allclose(trainer.scores(test.features) / trainer.learner.scale, expected, atol=5e-3)


def test_both_forms_of_ridge_give_scikit_learns_leave_one_out_errors():
    random = np.random.default_rng(0)
    h, y = torch.as_tensor(random.normal(size=(12, 20))), torch.as_tensor(random.normal(size=(12, 3)))
    expected = (
        RidgeCV([2.0], fit_intercept=False, store_cv_results=True).fit(h.numpy(), y.numpy()).cv_results_[7:, :, 0]
    )
    mixes, new = torch.linalg.qr(h[7:])
    factor, targets = torch.cat([h[:7], new]), torch.cat([y[:7], mixes.T @ y[7:]])
    assert np.allclose(ridge.dual_fit(factor, (factor @ factor.T).tril(), targets, 2.0, mixes).errors ** 2, expected)
    assert np.allclose(ridge.primal_fit((h.T @ h).tril(), h.T @ y, 2.0, h[7:], y[7:]).errors ** 2, expected)


def test_with_many_rows_ranpac_searches_only_as_they_pass_a_power_of_two(monkeypatch):
    train, trainer, searched = splits(classes=8, rows=10)[0], new_learner("ranpac", columns=50), []
    monkeypatch.setattr(
        ranpac, "hill_climb", lambda steps, start, losses: searched.append(len(trainer.ids) + 1) or start
    )
    for c in range(8):
        trainer.learn(train.select([c]))
    assert searched == [1, 2, 3, 4, 7]  # up to 30 rows are few, and then they pass 32 and 64


def test_ranpac_star_has_as_many_weights_as_rapf_at_100_classes():
    trainer = Trainer(find_method("ranpac-star"), {}, 0, torch.device("cpu"))
    trainer.learn(splits(classes=100, rows=2)[0])
    assert trainer.learner.trained_weights() == pytest.approx(512 * 512, rel=0.001)


def test_joint_is_scikit_learns_logistic_regression(sample):
    train, test = sample
    batch = LogisticRegression(C=10, tol=1e-8, max_iter=1000).fit(normalize(train.features), train.labels)
    found = in_tasks("joint", train, c=10).scores(test.features).softmax(dim=1)
    assert np.allclose(found, batch.predict_proba(normalize(test.features)), atol=0.01)


def test_a_walk_follows_a_clear_gain_and_ignores_noise():
    noise = torch.tensor([1.0, -1.0] * 8)
    assert tuning.hill_climb(range(9), 2, lambda step: torch.full((16,), (step - 5.0) ** 2)) == 5
    assert tuning.hill_climb(range(9), 7, lambda step: torch.full((16,), step + 1.0)) == 0
    assert tuning.hill_climb(range(9), 2, lambda step: 20 + step * (noise - 0.1)) == 2
    assert tuning.hill_climb(range(9), 2, lambda step: torch.full((16,), torch.inf if step < 4 else float(step))) == 4


def test_a_fifth_leaves_every_class_a_row():
    labels = torch.tensor([2] * 20 + [0] + [1] * 2)
    assert labels[tuning.a_fifth(labels, np.random.default_rng(0))].bincount().tolist() == [0, 1, 4]


def test_fused_products_equal_torchs_attention_on_each_image_alone():
    random = np.random.default_rng(0)
    images, tokens, maps, norm = (torch.as_tensor(random.normal(size=s)) for s in ((5, 8), (7, 8), (4, 8, 8), (2, 8)))
    maps /= 8**0.5
    sequences = torch.cat([images[:, None], tokens.expand(5, 7, 8)], dim=1)
    mixed = torch.nn.functional.scaled_dot_product_attention(*(sequences @ matrix for matrix in maps[:3]))
    fused = torch.nn.functional.layer_norm(sequences + mixed @ maps[3], (8,), *norm)
    expected = (fused[:, :1] * fused[:, 1:5]).sum(dim=2)
    assert_close(fused_products(images, tokens, 4, maps, norm), expected)
    in_training = fused_products(images, tokens, 4, maps, norm, drop=lambda values: values)
    assert_close(in_training, fused[:, 0] @ fused[:, 1:5].mean(dim=0).T)


def test_no_dropout_mask_is_shared_by_the_images_of_a_batch():
    shapes = []

    def drop(values):
        shapes.append(tuple(values.shape))
        return values

    fused_products(torch.ones(5, 16), torch.ones(7, 16), 4, torch.ones(4, 16, 16), torch.ones(2, 16), drop)
    assert shapes == [(5, 1 + 7), (5, 16)]


def test_herding_keeps_the_mean_and_takes_no_row_twice():
    assert herd(torch.tensor([[-9.0], [-2.0], [1.0], [3.0], [7.0]]), 3).flatten().tolist() == [1, -2, 3]


def test_proofs_classes_share_its_memory_and_it_counts_a_pair_of_maps_a_task(monkeypatch):
    monkeypatch.setattr(proof, "_MEMORY", 100)
    train, _ = splits(rows=30)
    trainer = new_learner("proof", epochs=1)
    for first, each in (0, 30), (2, 25), (4, 16):
        trainer.learn(train.select([first, first + 1]))
        assert trainer.learner.labels.bincount().tolist() == [each] * (first + 2)
    assert trainer.learner.trained_weights() == 3 * (2 * 17 * 16 + 3 * 16) + 4 * 16 * 16 + 2 * 16
    assert trained("proof", train, exemplars=3, epochs=1).learner.labels.bincount().tolist() == [3] * 6


def test_proof_scores_with_the_three_products_as_its_losses_scale_them():
    train, test = splits()
    learner, x = trained("proof", train, epochs=1).learner, torch.tensor(test.features)
    images, texts, to_texts, to_prototypes = learner._forward(x / x.norm(dim=1, keepdim=True), learner._weights())
    assert_close(learner.scores(x), 100 * images @ texts.T + to_texts + to_prototypes)
    assert_close(learner.scores(x[:1]), learner.scores(x)[:1], atol=1e-3, rtol=0)


def test_proof_does_not_collapse_in_its_second_task():
    arrays = np.load(shared("data/cifar50-clip-b16.npz"))
    cache = rapf.cache_from_arrays(**arrays)
    first, second = np.split(np.random.RandomState(1993).permutation(50)[:10], 2)
    trainer = new_learner("proof")
    for classes in first, second:
        trainer.learn(cache.train.select(classes))
    test = cache.test.select([*first, *second])
    assert np.mean(trainer.predict(test.features).numpy() == test.labels) > 0.85


@pytest.mark.parametrize(
    ("method", "params", "words"),
    [
        ("fecam", {"a1": 1}, "Lower a2"),
        ("ranpac", {"ridge": 1e-8, "columns": 150}, "Raise ridge"),
        ("ranpac", {"columns": 10**6}, "columns cannot be"),
        ("proof", {"lr": 1e30}, "diverged"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(method, params, words):
    with pytest.raises(RapfError, match=words):
        trained(method, splits(rows=100, noise=0)[0], **params)
