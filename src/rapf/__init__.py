"""Class-incremental learning on frozen CLIP features.

The names exported here are the public interface. Module paths below `rapf` are private and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rapf.api.caches import cache_from_arrays, concat_caches, encode_prompts, extract_features, import_features
    from rapf.api.errors import find_errors
    from rapf.api.runs import load_result, run
    from rapf.api.sweeps import sweep
    from rapf.classifier.classifier import Classifier, learn
    from rapf.classifier.estimator import Estimator as Estimator
    from rapf.errors import RapfError
    from rapf.experiment.options import load_cache
    from rapf.incremental.backbone.workload import Workload as Workload
    from rapf.incremental.contract import check_method as check_method
    from rapf.incremental.learner import DataProfile as DataProfile
    from rapf.incremental.learner import Diagnosis as Diagnosis
    from rapf.incremental.learner import Learner as Learner
    from rapf.incremental.learner import Task as Task
    from rapf.incremental.rapf.method import RAPF as RAPF
    from rapf.incremental.statistics import ClassStatistics as ClassStatistics
    from rapf.report.results import Results, load_results

# The names that need no torch.
__all__ = [
    "Classifier",
    "RapfError",
    "Results",
    "cache_from_arrays",
    "concat_caches",
    "encode_prompts",
    "extract_features",
    "find_errors",
    "import_features",
    "learn",
    "load_cache",
    "load_result",
    "load_results",
    "run",
    "sweep",
]

# Each name is imported when it is first used, so that the command line can take over Ctrl-C before any slow import.
_MODULES = dict.fromkeys(__all__, "api.caches") | {
    **dict.fromkeys(["load_result", "run"], "api.runs"),
    **dict.fromkeys(["DataProfile", "Diagnosis", "Learner", "Task"], "incremental.learner"),
    "ClassStatistics": "incremental.statistics",
    "Classifier": "classifier.classifier",
    "Estimator": "classifier.estimator",
    "RAPF": "incremental.rapf.method",
    "RapfError": "errors",
    "Results": "report.results",
    "Workload": "incremental.backbone.workload",
    "check_method": "incremental.contract",
    "find_errors": "api.errors",
    "learn": "classifier.classifier",
    "load_cache": "experiment.options",
    "load_results": "report.results",
    "sweep": "api.sweeps",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("rapf")
    if name not in _MODULES:
        raise AttributeError(f"module 'rapf' has no attribute '{name}'")
    return getattr(import_module(f"rapf.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__, "__version__"]
