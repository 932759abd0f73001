"""Read checkpoints of format 1, whose names the tables here hold. No file is rewritten."""

import re
from typing import Any

import jax
import numpy as np

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Members
from jaxevo.core.state import State
from jaxevo.distributions.cma import CmaState
from jaxevo.operators.config import ANY_NUMBER
from jaxevo.operators.exploration import ExplorationState
from jaxevo.operators.guided import GuidedState
from jaxevo.operators.restarts import PhaseStatistics, RestartState

# For each state class of a built-in operator, the format-1 names of the fields that were renamed.
_FIELD_NAMES: dict[type, dict[str, str]] = {
    GuidedState: {
        "mean": "centre",
        "sigma": "width",
        "block_scales": "shares",
        "learning_rate": "reach",
        "stagnation_count": "stalled",
    },
    ExplorationState: {
        "exploration_elites": "elders",
        "noise_free_count": "calm",
        "win_count": "lead",
    },
    RestartState: {
        "distribution": "shape",
        "statistics": "progress",
        "next_accumulation": "wide_pool",
    },
    PhaseStatistics: {
        "stagnation_count": "stalled",
        "smoothed_median": "level",
        "initial_best": "before",
    },
    CmaState: {"accumulation_factor": "pool"},
}

# The arrays that format 1 lacks, by name suffix, with the value that leaves the search unchanged.
_ADDED_ARRAYS = {
    "/fingerprints": 0,
    "/best_failure_count": 0,
    "/scale_factor": 1,
    "/magnitudes/multipliers": 1,
    "/magnitudes/probed_class": 0,
    "/has_plateaus": 0,
    "/restart_count": 0,
}
_WIDENED_DTYPES = {("float32", "float64"), ("int32", "int64")}  # for an objective on the host

# For each factory, the function that format 1 recorded, and then the arguments that it recorded.
_OPERATORS = {
    "uniform_crossover": ("crossover:_swap_genes", "p_crossover"),
    "crossover_from": ("crossover:_cross_each_pair", "function"),
    "reset_mutation": ("mutation:_reset_any", "reset", "p_mutation"),
    "sparse reset_mutation": ("mutation:_reset_a_few", "reset"),
    "gaussian_mutation": ("mutation:_add_noise", "sigma"),
    "mutation_from": ("mutation:_mutate_each", "function"),
    "covariance_mutation": ("covariance:_mutate\nfrozenset",),
    "guided_mutation": ("guidance:_mutate",),
    "scouting_mutation": ("scouting:_mutate", "main"),
    "switch_mutation": ("switch:_apply", "test", "if_false", "if_true"),
    "tri_criterion_selection": ("selection:_tri_criterion", "distance"),
    "truncation": ("selection:_fittest",),
    "keep_offspring": ("selection:_children",),
    "selection_from": ("selection:_choose", "function"),
}


def map_array_names(names: PyTree) -> dict[str, str]:
    """The current name for each format-1 name, given a tree whose leaves are the current names.

    It follows the types in the tree, so a field of a user's own state keeps its name.
    """

    def convert_tree(tree: PyTree) -> PyTree:
        types = (State, Members, *_FIELD_NAMES)
        return jax.tree.map(convert_node, tree, is_leaf=lambda node: isinstance(node, types))

    def convert_node(node: Any) -> Any:
        if isinstance(node, Members):
            return {"rows": node.rows, "origin": node.shared}
        if old_names := _FIELD_NAMES.get(type(node)):
            return {old_names.get(x, x): convert_tree(y) for x, y in node._asdict().items()}
        if not isinstance(node, State):
            return node
        best = node.best
        return (
            node.constants._asdict()
            | convert_tree(node.strategy.internal)._asdict()
            | {
                "genes": node.population.rows,
                "origin": node.population.shared,
                "fitness": node.fitness,
                "scored": node.strategy.is_evaluated,
                "best": {"genes": best.row, "fitness": best.fitness, "aux": best.aux},
                "key": node.key,
                "generation": node.generation,
                "extra_evaluations": node.evaluation_count.low,
            }
        )

    return pytrees.name_leaves(convert_tree(names))


def compute_evaluation_count(
    generation: np.ndarray, extra: np.ndarray, candidate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Format 1 stored only the evaluations beyond `candidate_count` in each generation."""
    high, low = np.divmod(generation.astype(np.int64) * candidate_count + extra, 2**32)
    return low, high


def get_added_value(name: str) -> int | None:
    """The value of an array that format 1 lacks, or None if it should have been stored."""
    return next((value for end, value in _ADDED_ARRAYS.items() if name.endswith(end)), None)


def is_convertible(name: str, dtype: str, shape: tuple[int, ...], like: Any) -> bool:
    """Whether a stored array differs from `like` only as the formats do, and converts exactly."""
    has_dtype = dtype == str(like.dtype) or (dtype, str(like.dtype)) in _WIDENED_DTYPES
    is_shared_scale = name.endswith("/space/scale") and shape == like.shape[:-1]
    return has_dtype and (shape == like.shape or is_shared_scale)


def convert_array(stored: np.ndarray, like: Any) -> np.ndarray:
    """A convertible array, in the dtype and the shape of `like`."""
    stored = stored.reshape(stored.shape + (1,) * (like.ndim - stored.ndim))
    return np.broadcast_to(stored, like.shape).astype(like.dtype)


def find_operator_difference(saved: dict[str, list], config: dict[str, Any]) -> str | None:
    """Compare format 1's operators with a config. What it did not record matches anything."""
    for role, entries in saved.items():
        text = "".join(f"{value}\n" for _, value in entries)
        if role not in config or not re.fullmatch(_create_pattern(config[role]), text, re.DOTALL):
            names = {
                f"jaxevo.operators.{x[0].split()[0]}": n.split()[-1] for n, x in _OPERATORS.items()
            }
            old = ", ".join(names.get(value) or value for _, value in entries)
            return f"the {role} was {old}, and is now {config.get(role)}"
    return None


def _create_pattern(value: Any) -> str:
    """A regular expression for the lines that format 1 would record for part of a config."""
    if isinstance(value, list):
        return "".join(map(_create_pattern, value))
    if not isinstance(value, dict):
        if value in (ANY_NUMBER, "built-in", "optax"):
            return ".*"
        forms = [str(value), repr(value), f"jaxevo.operators.distance:{value}_distance"]
        if isinstance(value, float):  # A user's float was recorded with all its digits.
            forms += [str(np.float32(value)), str(value).removesuffix(".0")]
        return f"(?:{'|'.join(map(re.escape, forms))})\n"
    if value["name"] not in _OPERATORS:
        return _create_pattern(value["apply"])
    is_sparse = value["name"] == "reset_mutation" and value["p_mutation"] is None
    function, *arguments = _OPERATORS["sparse " * is_sparse + value["name"]]
    prefix = re.escape(f"jaxevo.operators.{function}\n")
    return prefix + _create_pattern([value[x] for x in arguments])
