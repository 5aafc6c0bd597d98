"""Opening the files of earlier releases. Each step is a pure function from one format's contents to the next one's."""

from typing import Any


def result(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a stored result's fields as today's format has them. Those that it never recorded keep their defaults."""
    if version < 3:
        fields = fields | {"is_reference": fields["method"] == "joint" and not fields.get("method_source")}
    return fields
