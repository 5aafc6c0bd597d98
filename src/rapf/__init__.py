"""Class-incremental learning on frozen CLIP features.

The names exported here are the public interface. Module paths below `rapf` are private and may change.
"""

from importlib.metadata import version
from typing import TYPE_CHECKING

from rapf.api import cache_from_arrays, extract_features, import_features, load_cache, load_result, run
from rapf.classifier.classifier import Classifier, learn
from rapf.errors import RapfError
from rapf.report.interface import Results, load_results

if TYPE_CHECKING:
    from rapf.classifier.estimator import Estimator as Estimator

__version__ = version("rapf")
__all__ = [
    "Classifier",
    "RapfError",
    "Results",
    "cache_from_arrays",
    "extract_features",
    "import_features",
    "learn",
    "load_cache",
    "load_result",
    "load_results",
    "run",
]


def __getattr__(name: str) -> type:
    """`Estimator` imports scikit-learn and torch, so it is loaded only when it is named."""
    if name != "Estimator":
        raise AttributeError(f"module 'rapf' has no attribute '{name}'")
    from rapf.classifier.estimator import Estimator

    return Estimator
