"""A run says when it gives a poor number, and what it suggests helps."""

import re

import pytest
from helpers import blobs

import rapf


@pytest.mark.parametrize("aligned", [True, False])
def test_a_task_that_was_not_learned_is_named_with_a_remedy_that_learns_it(make_cache, caplog, aligned):
    make_cache(arrays=blobs(rows=5, width=32, noise=0.2))
    cache = rapf.import_features("blobs.npz", aligned=aligned)
    (run,) = rapf.run(cache, alpha="auto", preset="paper").runs
    assert run.warnings.keys() == ({"unlearned task", "below zero-shot"} if aligned else {"unlearned task"})
    assert "did not learn task" in caplog.text
    (again,) = rapf.run(cache, preset=re.search(r"--preset (\w+)", run.warnings["unlearned task"])[1]).runs
    assert (again.last > 95, again.warnings) == (True, {})


@pytest.mark.parametrize("method", ["zero-shot", "ncm", "auto"])
def test_a_sound_run_has_no_warning(make_cache, method):
    assert rapf.run(make_cache(), method=method).runs[0].warnings == {}
