"""Class-incremental learning on frozen CLIP features.

The names exported here are the public interface. Module paths below `rapf` are private and may change.
"""

from importlib.metadata import version

from rapf.api import extract_features, import_features, load_cache, load_result, run
from rapf.errors import RapfError

__version__ = version("rapf")
__all__ = ["RapfError", "extract_features", "import_features", "load_cache", "load_result", "run"]
