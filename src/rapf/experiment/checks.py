"""Ways in which a run of any method gives a poor number with no error."""

from rapf.experiment.result import Result

_LEAST_EXPECTED = 5  # right answers. With fewer, none may be right by bad luck


def result_warnings(result: Result, is_rapf: bool) -> dict[str, str]:
    """Return the warnings, each under a short name."""
    if result.method == "zero-shot":
        return {}
    found = {}
    if unlearned := [task for task in range(len(result.correct)) if _is_unlearned(result, task)]:
        task = unlearned[-1]
        others = f", and {len(unlearned) - 1} more" if len(unlearned) > 1 else ""
        found["unlearned task"] = (
            f"{result.method} did not learn task {task + 1}{others}: just after it, {result.correct[task][task]} "
            f"of its {result.test_rows[task]} test rows were right. {_remedy(result, is_rapf)}"
        )
    if result.zero_shot is not None and result.last < result.zero_shot - 1e-9:
        found["below zero-shot"] = (
            f"{result.method} ends at {result.last:.1f}, below the {result.zero_shot:.1f} of zero-shot, which learns "
            f"nothing. {_remedy(result, is_rapf)}"
        )
    return found


def _is_unlearned(result: Result, task: int) -> bool:
    """Say whether a task had under a quarter of the older classes' accuracy or, for the first, no more than chance."""
    right, rows = result.correct[task], result.test_rows
    if task == 0:
        by_chance = rows[0] / result.classes[0]
        return result.classes[0] > 1 and by_chance >= _LEAST_EXPECTED and right[0] <= by_chance
    expected = rows[task] * sum(right[:task]) / sum(rows[:task])
    return expected >= _LEAST_EXPECTED and right[task] < expected / 4


def _remedy(result: Result, is_rapf: bool) -> str:
    settings: dict[str, object] = {"lr": 0.01} if result.zero_shot is None else {"start": "identity"}
    settings["replay"] = "balanced"
    if is_rapf and (
        untried := [f"--set {name}={value}" for name, value in settings.items() if result.params[name] != value]
    ):
        return f"With few rows, replay swamps a task and a random start is not trained away. Try {' '.join(untried)}."
    if result.method == "auto":
        return "Check the labels of its classes, and give them more rows."
    return "Try --method auto, which needs few rows."
