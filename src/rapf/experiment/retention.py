"""Keeping each figure of --also-score with its cache. A run has one file, whichever caches it has scored."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from rapf.experiment.request import Job
from rapf.experiment.result import Result

_HASH_DIGITS = 8


def distinct_names(caches: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return a name of its own for each (name, hash), by hash. Of two names for one cache, the first counts."""
    names: dict[str, str] = {}
    for name, sha256 in caches:
        names.setdefault(sha256, name.removesuffix(f" {sha256[:_HASH_DIGITS]}"))
    taken = list(names.values())
    return {sha256: name + f" {sha256[:_HASH_DIGITS]}" * (taken.count(name) > 1) for sha256, name in names.items()}


def named_alike(results: Sequence[Result]) -> list[Result]:
    """Name the caches so that a name means the same one in every result. Figures are averaged by name."""
    names = distinct_names((name, each.sha256) for result in results for name, each in result.retention.items())
    return [replace(run, retention={names[each.sha256]: each for each in run.retention.values()}) for run in results]


def scoring_for_both(job: Job, other: Job) -> Job:
    """Return one job in place of two that differ only in the caches that they also score."""
    tests = {test.sha256: test for test in job.also_score + other.also_score}
    names = distinct_names((test.name, test.sha256) for test in tests.values())
    return replace(job, also_score=tuple(replace(test, name=names[sha256]) for sha256, test in tests.items()))


def as_asked(result: Result, job: Job) -> Result | None:
    """Return the result with just the job's caches, or None if it lacks one: only a live learner can be scored."""
    scored = {each.sha256: each for each in result.retention.values()}
    if any(test.sha256 not in scored for test in job.also_score):
        return None
    return replace(result, retention={test.name: scored[test.sha256] for test in job.also_score})


def with_earlier_scores(result: Result, earlier: Result) -> Result:
    """Add the caches that the same run scored when it was saved before."""
    earlier, result = named_alike([earlier, result])
    return replace(result, retention=earlier.retention | result.retention)
