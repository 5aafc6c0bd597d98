"""A worker has one thread and a lone run has all. They learn the same."""

import pytest
import torch
from helpers import splits
from learners import new_learner


@pytest.mark.parametrize("method", ["auto", "gda", "joint", "ranpac", "wide"])
def test_scores_do_not_depend_on_the_threads(method):
    train, test = splits(rows=200, width=24 if method == "wide" else 256, noise=3)
    scores, before = [], torch.get_num_threads()
    try:
        for threads in 1, 2:
            torch.set_num_threads(threads)
            trainer = new_learner(method, **({"columns": 1100} if method == "ranpac" else {}))
            for classes in [0, 1, 2], [3, 4, 5]:
                trainer.learn(train.select(classes))
            scores.append(trainer.scores(test.features))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*scores)
