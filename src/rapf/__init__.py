"""Class-incremental learning on frozen CLIP features.

The names exported here are the public interface. Module paths below `rapf` are private and may change.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rapf.api import (
    cache_from_arrays,
    concat_caches,
    extract_features,
    import_features,
    load_cache,
    load_result,
    run,
    sweep,
)
from rapf.classifier.classifier import Classifier, learn
from rapf.errors import RapfError
from rapf.report.interface import Results, load_results

if TYPE_CHECKING:
    from rapf.classifier.estimator import Estimator as Estimator
    from rapf.incremental.contract import check_method as check_method
    from rapf.incremental.learner import Learner as Learner
    from rapf.incremental.rapf.definition import RAPF as RAPF

__version__ = version("rapf")
__all__ = [
    "Classifier",
    "RapfError",
    "Results",
    "cache_from_arrays",
    "concat_caches",
    "extract_features",
    "import_features",
    "learn",
    "load_cache",
    "load_result",
    "load_results",
    "run",
    "sweep",
]


# These import torch, so each is loaded only when it is named.
_LAZY = {
    "Estimator": "classifier.estimator",
    "Learner": "incremental.learner",
    "RAPF": "incremental.rapf.definition",
    "check_method": "incremental.contract",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rapf' has no attribute '{name}'")
    return getattr(import_module(f"rapf.{_LAZY[name]}"), name)
