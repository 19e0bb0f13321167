"""Rewrites what pydantic and zod write, and llguidance refuses, to a schema that means the same."""

from typing import Any

from shardwell.cluster.text.schema_depth import target_of

_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path")
_NO_DEMAND: dict[str, tuple[Any, ...]] = {
    "format": _ANY_TEXT,
    "propertyNames": ({"type": "string"},),
    "uniqueItems": (False,),
}


def rewrite_idioms(node: dict[str, Any], root: dict[str, Any]) -> None:
    """Changes ``node``, which is one of the schemas in ``root``, and what it refers to."""
    for key, values in _NO_DEMAND.items():
        if node.get(key) in values:
            del node[key]
    match node:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)} if (
            "anyOf" not in node
        ):
            # The tag keeps the branches apart, and parsers need it even where it has a default.
            del node["discriminator"], node["oneOf"]
            node["anyOf"] = branches
            for branch in branches:
                _require(tag, branch, root)


def _require(name: str, branch: Any, root: dict[str, Any]) -> None:
    if isinstance(branch, dict) and isinstance(ref := branch.get("$ref"), str):
        branch = target_of(root, ref)
    match branch:
        case {"properties": dict(properties)} if name in properties:
            required = branch.get("required", [])
            if isinstance(required, list) and name not in required:
                branch["required"] = [*required, name]
