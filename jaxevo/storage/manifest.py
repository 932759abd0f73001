"""Describe a state in plain data, and name the first difference between two descriptions."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.state import State
from jaxevo.encodings.adapters import LowRankEncoding
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.encodings.samples import SampleEncoding
from jaxevo.encodings.seeds import PolicyEncoding, SeedEncoding
from jaxevo.operators.config import find_config_difference

type Manifest = dict[str, Any]


def find_states(tree: PyTree) -> dict[str, State]:
    """The states in a tree, by their paths."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, State))
    return {pytrees.format_path(path): node for path, node in nodes if isinstance(node, State)}


def format_type(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def describe_states(tree: PyTree) -> list[Manifest]:
    """What the arrays of each state in a tree mean."""
    return [
        {
            "path": path,
            "model": [[x.name, format_type(x), x.searched] for x in state.spec.layout.leaves],
            "encoding": describe_encoding(state.spec.encoding),
            "genes": state.spec.gene_count,
            "maximize": state.spec.maximize,
            "rescore": state.spec.rescore,
            "population_size": state.fitness.shape[-1],
            **_describe_mutants(state),
            **_describe_domains(state),
            **_describe_scores(state),
            "strategy": json.loads(state.spec.strategy_names),
        }
        for path, state in find_states(tree).items()
    ]


def _describe_mutants(state: State) -> Manifest:
    mutants = getattr(state.strategy.internal, "mutants", None)
    return {} if mutants is None else {"mutants": mutants.shape[-1]}


def _describe_domains(state: State) -> Manifest:
    domains = {leaf.name: repr(leaf.domain) for leaf in state.spec.layout.leaves if leaf.domain}
    return {"types": domains} if domains else {}


def _describe_scores(state: State) -> Manifest:
    signs, count = state.spec.objective_signs, state.spec.constraint_count
    fields = {"objective_signs": signs and list(signs), "constraint_count": count}
    return {name: value for name, value in fields.items() if value}


def describe_encoding(encoding: Any) -> Any:
    if isinstance(encoding, SeedEncoding):
        return "episodic" if isinstance(encoding, PolicyEncoding) else "mirrored"
    if isinstance(encoding, SampleEncoding):
        return "guided"
    if isinstance(encoding, LowRankEncoding):
        return dataclasses.asdict(encoding)
    return None if isinstance(encoding, DenseEncoding) else type(encoding).__qualname__


def find_state_differences(saved: list[Manifest], like: PyTree) -> Iterator[str]:
    def label_arrays(state: Manifest) -> Manifest:
        return {
            f"the model's array {name!r}": shape + ("" if searched else ", not searched")
            for name, shape, searched in state["model"]
        }

    def label_settings(state: Manifest) -> Manifest:
        return {
            **{f"the typed leaf {name!r}": text for name, text in state.get("types", {}).items()},
            "the order of the model's arrays": [name for name, *_ in state["model"]],
            "the list of objective directions": state.get("objective_signs", "absent"),
            "the number of constraint values": state.get("constraint_count", 0),
            **{x: state[x] for x in ("encoding", "maximize", "rescore", "population_size")},
            "the number of genes": state["genes"],
            "the number of members that mutate": state.get("mutants"),
        }

    given = describe_states(like)
    if len(saved) != len(given):
        yield f"the number of optimizer states was {len(saved)}, and is now {len(given)}"
    for old, new in zip(saved, given, strict=False):
        yield from find_differences(label_arrays(old), label_arrays(new))
        yield from find_differences(label_settings(old), label_settings(new))
        if "strategy" in old and (text := find_config_difference(old["strategy"], new["strategy"])):
            yield text


def find_differences(saved: Manifest, given: Manifest) -> Iterator[str]:
    for name in saved | given:
        old, new = saved.get(name, "absent"), given.get(name, "absent")
        if old != new:
            yield f"{name} was {old}, and is now {new}"
