"""What a run is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for. None leaves the choice to rapf."""

    method: str = "rapf"
    params: Mapping[str, object] = field(default_factory=dict)
    orders: int | None = None
    order_files: tuple[Path, ...] = ()
    base: int | None = None
    increment: int | None = None
    seed: int = 0
    preset: str | None = None
    device: str = "auto"
