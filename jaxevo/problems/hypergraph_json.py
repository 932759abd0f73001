"""Parse the JSON layouts of a hypergraph: a list of lists, HIF, and hyperedges by name."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from jaxevo.problems.hypergraph import check_memberships
from jaxevo.problems.hypergraph_checks import COLUMN_TITLE

_EXPECTED = "expected a JSON list of lists such as [[1, 2, 3], [3, 4]], an object of lists, or HIF"
_CONTAINER_KEYS = ("hyperedges", "edges", "links", "edge-dict")


def parse_json(text: str) -> list[Any]:
    """Return the hyperedges. `from_hyperedges` validates their node ids."""
    if '"' not in text:  # Each comma then separates two memberships.
        check_memberships(text.count(",") + 1)
    try:
        document = json.loads(text, object_pairs_hook=_build_object)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{_EXPECTED}: {error}") from None
    hyperedges = _extract_hyperedges(document)
    if not isinstance(hyperedges, list):
        raise ValueError(f"{_EXPECTED}, but found {hyperedges!r:.40}")
    check_memberships(sum(len(nodes) for nodes in hyperedges if isinstance(nodes, list)))
    return [list(map(_normalize_id, x)) if isinstance(x, list) else x for x in hyperedges]


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """By default `json` keeps only the last value of a duplicate key."""
    if len(result := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r:.40} more than once")
    return result


def _normalize_id(node: Any) -> Any:
    """Escape sequences bypass the normalisation of the file's text."""
    return unicodedata.normalize("NFC", node) if isinstance(node, str) else node


def _extract_hyperedges(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    if document.get("network-type") == "directed" or document.get("directed") is True:
        raise ValueError("the file declares a directed network; directions are not supported")
    if "incidences" in document:
        return _group_incidences(document)
    container = next((document[key] for key in _CONTAINER_KEYS if key in document), None)
    if container is None:
        _check_keys_are_hyperedges(document)
        return list(document.values())
    if isinstance(container, list):
        return list(map(_extract_endpoints, container))
    return list(container.values()) if isinstance(container, dict) else container


def _extract_endpoints(edge: Any) -> Any:
    """NetworkX and D3 write an edge as an object."""
    if not (isinstance(edge, dict) and {"source", "target"} <= edge.keys()):
        return edge
    _check_unweighted(edge)
    return [edge["source"], edge["target"]]


def _group_incidences(document: dict[str, Any]) -> list[list[Any]]:
    """The Hypergraph Interchange Format has one record for each membership."""
    incidences, edges = document["incidences"], document.get("edges", [])
    if not (isinstance(incidences, list) and isinstance(edges, list)):
        raise ValueError('"incidences" and "edges" must be lists in HIF')
    check_memberships(len(incidences))
    hyperedges = defaultdict(list)
    for number, record in enumerate(incidences, 1):
        edge = record.get("edge") if isinstance(record, dict) else None
        if type(edge) not in (int, str) or type(record.get("node")) not in (int, str):
            raise ValueError(
                f'incidence {number} is {record!r:.60}; it needs an "edge" and a "node", '
                "each an integer or a string"
            )
        hyperedges[_normalize_id(edge)].append(record["node"])
    for record in (*incidences, *edges):
        _check_unweighted(record)
    return list(hyperedges.values())


def _check_unweighted(record: Any) -> None:
    if isinstance(record, dict) and record.get("weight") not in (None, 1):
        raise ValueError(f"{record!r:.60} has a weight; weights are not supported, so remove them")


def _check_keys_are_hyperedges(document: dict[str, Any]) -> None:
    """An object of lists could also be a table by columns, or an adjacency list."""
    for key, value in document.items():
        if not isinstance(value, list):
            raise ValueError(f"{_EXPECTED}, but the key {key!r:.40} has the value {value!r:.40}")
    if document and all(COLUMN_TITLE.fullmatch(key) for key in document):
        raise ValueError(f"the keys {list(document)!r:.60} look like column titles; {_EXPECTED}")
    check_memberships(sum(map(len, document.values())))
    pairs = {(key, str(node)) for key, nodes in document.items() for node in nodes}
    has_node_key = any(node in document and not re.fullmatch(r"\d+", node) for _, node in pairs)
    is_symmetric = pairs and all(key != node and (node, key) in pairs for key, node in pairs)
    if has_node_key or is_symmetric:
        raise ValueError(
            "the keys are also nodes, so the object looks like an adjacency list; "
            'write a list of lists, or nest the object under "hyperedges"'
        )
