"""RAPF written straight from the equations, with autograd and no care for speed. It shares no code with rapf."""

import numpy as np
import torch
from torch.distributions import MultivariateNormal
from torch.nn.functional import cosine_similarity, cross_entropy, normalize, relu


def scores(weight, text, x):
    """Eq. 1."""
    return 100 * normalize(x @ weight.T) @ text.T


def loss(weight, text, x, labels, drawn=None, pairs=None, margin=0.1, euclidean_pairs=None):
    """Eq. 2 plus eq. 5. With `euclidean_pairs`, the hinge is in distances and summed over that many pairs."""
    total = cross_entropy(scores(weight, text, x), labels)
    if pairs is None:
        return total
    z, old, new = normalize(drawn @ weight.T), text[pairs[:, 0]], text[pairs[:, 1]]
    if euclidean_pairs:
        return total + euclidean_pairs * relu((z - old).norm(dim=1) - (z - new).norm(dim=1) + margin).mean()
    return total + relu(margin - cosine_similarity(z, old) + cosine_similarity(z, new)).mean()


def optimiser(weight, lr=1e-3):
    adam = torch.optim.Adam([weight], lr=lr)
    return adam, torch.optim.lr_scheduler.MultiStepLR(adam, [4, 10], 0.1)


def covariance(rows, shrink):
    sigma, eye = torch.cov(rows.T), torch.eye(rows.shape[1], dtype=rows.dtype)
    if shrink:
        sigma = sigma + sigma.diag().mean() * eye + sigma[eye == 0].mean() * (1 - eye)
    return sigma + 1e-4 * rows.square().sum(dim=1).mean() / 10**2 * eye


def fuse(old, new, bias):
    """Eq. 7 to 11."""
    basis = torch.linalg.svd(old).U
    r_old, r_new = basis.T @ old, basis.T @ new
    difference = (r_new - r_old).abs()
    mask = torch.minimum(torch.tensor(1.0), difference / difference.max() + bias)
    return basis @ ((1 - mask) * r_old + mask * r_new)


def run(cache, tasks, seed, *, alpha, batch_size, replay, replay_classes, hinge_draws, fusion_bias, shrinkage):
    """Return the accuracy after each task, with fresh draws for every replayed class and every pair at every step."""
    torch.manual_seed(seed)
    order = [c for task in tasks for c in task]
    x, test_x = (torch.tensor(split.features).float() for split in (cache.train, cache.test))
    y, test_y = (torch.tensor(np.argsort(order)[split.labels]) for split in (cache.train, cache.test))
    text = normalize(torch.tensor(cache.train.text)[order])
    weight = torch.nn.Linear(x.shape[1], text.shape[1], bias=False).weight
    gaussians, accuracy = [], []

    def draw(classes, count):
        return torch.cat([gaussians[c].sample((count,)) for c in classes]).float()

    for task in tasks:
        old, seen = len(gaussians), len(gaussians) + len(task)
        rows = ((old <= y) & (y < seen)).nonzero()[:, 0]
        pairs = [(o, n) for o in range(old) for n in range(old, seen) if (text[o] - text[n]).norm() < alpha]
        before = weight.detach().clone()
        adam, schedule = optimiser(weight)
        for _ in range(15):
            batches, shuffled = rows[torch.randperm(len(rows))].split(batch_size), torch.randperm(old)
            for step, batch in enumerate(batches):
                step_x, step_y, hinge = x[batch], y[batch], ()
                if old:
                    classes = shuffled[(step * replay_classes + torch.arange(replay_classes)) % old]
                    each = round(replay / len(batches) / replay_classes)
                    step_x = torch.cat([step_x, draw(classes, each)])
                    step_y = torch.cat([step_y, classes.repeat_interleave(each)])
                if pairs:
                    hinge = (
                        draw([o for o, _ in pairs], hinge_draws),
                        torch.tensor(pairs).repeat_interleave(hinge_draws, 0),
                    )
                adam.zero_grad()
                loss(weight, text[:seen], step_x, step_y, *hinge).backward()
                adam.step()
            schedule.step()
        if old:
            weight.data = fuse(before, weight.data, fusion_bias)
        for c in range(old, seen):
            own = x[y == c].double()
            gaussians.append(MultivariateNormal(own.mean(dim=0), covariance(own, shrinkage == "on")))
        predicted = scores(weight, text[:seen], test_x[test_y < seen]).argmax(dim=1)
        accuracy.append(100 * (predicted == test_y[test_y < seen]).float().mean().item())
    return accuracy
