"""Bounds how deep a JSON schema goes, through its references too.

llguidance compiles a schema by recursion, and a stack overflow there would end the process.
"""

from collections import Counter
from typing import Any
from urllib.parse import unquote

from shardwell.cluster.text import limits
from shardwell.cluster.text.validation import invalid


def check_depth(schema: dict[str, Any], field: str) -> None:
    root = _measure(schema, field)
    if len(root[1]) > limits.MAX_REFERENCES:
        problem = f"the schema has {len(root[1])} distinct $refs"
        raise invalid(field, f"{problem}; the limit is {limits.MAX_REFERENCES}.")
    parts = {"#": root} | {ref: _measure(target_of(schema, ref), field) for ref in root[1] - {"#"}}
    if (depth := _longest_chain(parts)) > limits.MAX_REFERENCE_DEPTH:
        problem = f"the schema's $refs could nest {depth} levels deep"
        raise invalid(field, f"{problem}; the limit is {limits.MAX_REFERENCE_DEPTH}.")


def _measure(part: Any, field: str) -> tuple[int, set[str]]:
    """Its levels of nesting, and the references in it."""
    level: list[Any] = [part] if isinstance(part, dict) else []
    refs, depth = set(), 0
    while level:
        depth += 1
        if depth > limits.MAX_SCHEMA_DEPTH:
            raise invalid(field, f"the schema is nested deeper than {depth - 1} levels.")
        for node in level:
            if isinstance(node, dict) and isinstance(ref := node.get("$ref"), str):
                if ref != "#" and not ref.startswith("#/"):
                    raise invalid(field, f"$ref {ref[:100]!r} must have the form '#/$defs/Name'.")
                refs.add(ref)
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, dict | list | tuple)
        ]
    return depth, refs


def target_of(node: Any, ref: str) -> Any:
    """None if it points at nothing, which the compiler reports."""
    try:
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[key if isinstance(node, dict) else int(key)]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _longest_chain(parts: dict[str, tuple[int, set[str]]]) -> int:
    """The compiler enters each part once, so parts that refer to each other count once each."""
    bit = {name: 1 << i for i, name in enumerate(parts)}
    reach = {name: sum(bit[ref] for ref in refs | {name}) for name, (_, refs) in parts.items()}
    for via in parts:  # Warshall's closure; the parts of a cycle end with equal sets
        for name, reached in reach.items():
            if reached & bit[via]:
                reach[name] = reached | reach[via]
    own, below = Counter[int](), Counter[int]()
    for name in sorted(parts, key=lambda name: reach[name].bit_count()):
        depth, refs = parts[name]
        cycle = reach[name]
        own[cycle] += depth
        for other in {reach[ref] for ref in refs} - {cycle}:
            below[cycle] = max(below[cycle], own[other] + below[other])
    return own[reach["#"]] + below[reach["#"]]
