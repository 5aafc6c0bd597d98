"""A run says when it gives a poor number, and what it suggests helps."""

import re

import pytest
from helpers import blobs, shared

import rapf


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("source", ["made here", "shared"])
def test_a_task_that_was_not_learned_is_named_with_a_setting_that_learns_it(make_cache, caplog, source, aligned):
    make_cache(arrays=blobs(rows=5, width=32, noise=0.2))
    file = "blobs.npz" if source == "made here" else shared("cases/new-task-unlearned/easy.npz")
    cache = rapf.import_features(file, aligned=aligned)
    (run,) = rapf.run(cache, alpha="auto").runs
    assert run.warnings.keys() == ({"unlearned task", "below zero-shot"} if aligned else {"unlearned task"})
    assert "did not learn task" in caplog.text
    suggested = dict(re.findall(r"--set (\w+)=(\S*\w)", run.warnings["unlearned task"]))
    (again,) = rapf.run(cache, alpha="auto", **suggested).runs
    assert (again.last > 95, again.warnings) == (True, {})


@pytest.mark.parametrize("method", ["zero-shot", "ncm", "auto"])
def test_a_sound_run_has_no_warning(make_cache, method):
    assert rapf.run(make_cache(), method=method).runs[0].warnings == {}
