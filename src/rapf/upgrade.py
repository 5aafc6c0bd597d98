"""Opening the files of earlier releases. Each step is a pure function from one format's contents to the next one's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Header = dict[str, Any]
Arrays = dict[str, NDArray[Any]]

_SEEN_3 = np.dtype([("digests", "<i8", 2), ("class", "<i4"), ("task", "<i4"), ("margin", "<f4")])
_UNKNOWN_TASK = -1


def result(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a stored result's fields as today's format has them. Those that it never recorded keep their defaults."""
    if version < 3:
        fields = fields | {"is_reference": fields["method"] == "joint" and not fields.get("method_source")}
    return fields


def model(header: Header, arrays: Arrays, version: int) -> tuple[Header, Arrays]:
    """Return a model's header and arrays as today's format has them. Version 2 was never released, and reads as 1."""
    if version < 3:
        header, arrays = _model_3(header, arrays)
    if version < 4:
        header, arrays = _model_4(header, arrays)
    return header, arrays


def _model_3(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Version 1 has a digest and a class in each row of `seen`: two rows for an image, and one for a cache's row.

    In a class of both kinds the pairs cannot be told, so each digest gets an entry.
    """
    digests, classes = arrays["seen"].T
    rows = np.array([known["rows"] for known in header["classes"]])
    is_paired = (np.bincount(classes, minlength=len(rows)) == 2 * rows)[classes]
    first = np.flatnonzero(~is_paired | (is_paired.cumsum() % 2 == 1))
    seen = np.empty(len(first), _SEEN_3)
    seen["digests"] = np.stack([digests[first], digests[first + is_paired[first]]], axis=1)
    seen["class"], seen["task"], seen["margin"] = classes[first], _UNKNOWN_TASK, np.inf
    return header, arrays | {"seen": seen.view(np.uint8).reshape(-1, _SEEN_3.itemsize)}


def _model_4(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Give a built-in method its named arrays. Version 3 has its attributes, under a layout, or else version 1's."""
    if header.get("method_source"):
        return header, arrays
    state = {name.removeprefix("state/"): array for name, array in arrays.items() if name.startswith("state/")}
    arrays = {name: array for name, array in arrays.items() if not name.startswith("state/")}
    method, tasks = header["method"], len(header["history"])
    layout = header.get("layout")
    state = _from_layout(method, layout, state) if layout else _from_version_1(method, state)

    # A model that began in version 1 has no record of what its first tasks tuned, so they cannot be discounted.
    if method in ("auto", "gda"):
        name, start = ("evidence", 1) if method == "auto" else ("task_losses", 0)
        unrecorded = start + tasks - len(state[name])
        state[name] = np.insert(state[name], [start] * unrecorded, 0, axis=0)
        seen = arrays["seen"].copy()
        task_of = seen.view(_SEEN_3)["task"]
        task_of[task_of < unrecorded] = _UNKNOWN_TASK
        arrays["seen"] = seen
    if method == "proof":  # it began with no biases, and scored its first product at a scale of 1
        no_bias = np.zeros(1, np.float32)
        state = {"image_bias": no_bias, "text_bias": no_bias, "scale": np.ones((), np.float32)} | state
    return header | {"layout": None}, arrays | {f"state/{name}": array for name, array in state.items()}


def _from_layout(method: str, layout: dict[str, Any], stored: Arrays) -> Arrays:
    places = {name: node["place"] for name, node in layout.items() if isinstance(node, dict)}
    state = {name: stored[place] for name, place in places.items() if place in stored}
    if method == "rapf":
        return {name: stored[f"gaussians.{name}"] for name in ("means", "factors", "ranks", "spreads")} | {
            "adapter": state["adapter"],
            "text": state["text"],
            "neighbours": state["_all_neighbours"],
            "variances": np.array(layout["_variances"]["items"], np.float64),
        }
    if method == "proof" and "scale" in layout:
        state["scale"] = np.array(layout["scale"], np.float32)
    return {name: array for name, array in state.items() if not name.startswith("_")}


def _from_version_1(method: str, state: Arrays) -> Arrays:
    if method == "rapf":
        renamed = {"weight": "adapter", "separated": "neighbours"}
        return {renamed.get(name, name): array for name, array in state.items()}
    if method == "gda":
        return state | {"task_losses": state["losses"][None][:0]}
    if method == "auto":  # it padded each class's directions, of which a class keeps one for every 4 rows, up to 16
        ranks, precision = np.minimum(state["counts"] // 4, 16), state["weight_precision"]
        directions = np.pad(state["directions"], ((0, 0), (0, 16), (0, 0)))[:, :16]
        posterior = np.column_stack([precision, precision @ state["weights"]])
        return state | {"directions": directions[np.arange(16) < ranks[:, None]], "evidence": posterior[None]}
    return state
