"""The table of methods. A new one is a file beside this and an entry here."""

from collections.abc import Mapping
from typing import Any, get_type_hints

import torch
from pydantic import TypeAdapter, ValidationError

from rapf.errors import RapfError
from rapf.incremental.auto.method import Auto
from rapf.incremental.baselines.fecam import Fecam
from rapf.incremental.baselines.gda import Gda
from rapf.incremental.baselines.joint import Joint
from rapf.incremental.baselines.ncm import NearestClassMean
from rapf.incremental.baselines.proof import Proof
from rapf.incremental.baselines.ranpac import Ranpac, RanpacStar
from rapf.incremental.baselines.zero_shot import ZeroShot
from rapf.incremental.learner import Learner
from rapf.incremental.rapf.definition import Rapf

METHODS: dict[str, type[Learner]] = {
    "rapf": Rapf,
    "zero-shot": ZeroShot,
    "ncm": NearestClassMean,
    "gda": Gda,
    "fecam": Fecam,
    "ranpac": Ranpac,
    "ranpac-star": RanpacStar,
    "proof": Proof,
    "joint": Joint,
    "auto": Auto,
}


def create_learner(method: str, parameters: Mapping[str, object], seed: int, device: torch.device) -> Learner:
    """Return a new learner. A parameter may be given as text, as it is typed on the command line."""
    if method not in METHODS:
        raise RapfError(f"There is no method '{method}'. Choose from: {', '.join(METHODS)}.")
    kind = METHODS[method]
    valid, types = kind.parameter_names(), get_type_hints(kind, include_extras=True)
    values: dict[str, Any] = {}
    for name, value in parameters.items():
        if name not in valid:
            remedy = f"Choose from: {', '.join(valid)}." if valid else "It has no parameters, so leave that out."
            raise RapfError(f"The method {method} has no parameter '{name}'. {remedy}")
        try:
            values[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            wanted = ", or ".join(
                fault["msg"].removeprefix("Input should be ").split(", unable")[0] for fault in error.errors()
            )
            raise RapfError(f"{name} cannot be '{value}'. It should be {wanted}.") from error
    return kind(seed=seed, device=device, **values)
