"""From the table [optimizer] to an optimizer."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import jaxevo
from jaxevo.cli import schema, user_code
from jaxevo.cli.tasks import Task
from jaxevo.optimizers.pareto import Direction, parse_directions

_OPERATORS = schema.PRESETS["genetic"]


def build_task_optimizer(
    table: schema.OptimizerTable, mesh: Mesh | None, task: Task
) -> jaxevo.Optimizer:
    """The optimizer with the task's directions, and its bounds unless the table has others."""
    directions = task.set_description.directions
    if table.name == "pareto" and directions is None:
        raise ValueError(
            'optimizer.name is "pareto", but the problem has one objective. For a function that '
            'returns several, set problem.directions, such as ["min", "max"].'
        )
    optimizer = build_optimizer(table, mesh, directions)
    if directions and optimizer.strategy.get_objective_signs() != parse_directions(directions):
        raise ValueError(
            f"The problem has the directions {list(directions)}, which {table.name} does not "
            'search. Set optimizer.name = "pareto".'
        )
    unset = {name: x for name, x in task.bounds.items() if getattr(optimizer, name) is None}
    return optimizer.replace(**unset)


def build_optimizer(
    table: schema.OptimizerTable, mesh: Mesh | None, directions: Sequence[Direction] | None
) -> jaxevo.Optimizer:
    """Only the keys that are set are passed on, so the library's defaults hold for the rest."""
    settings = table.get_values("name", "budget", "rank", "mesh")
    for key, value in settings.items():
        if key in _OPERATORS:
            settings[key] = user_code.load_value(value)
        elif isinstance(value, list):
            settings[key] = np.array(value)
    if table.dtype is not None:
        settings["dtype"] = jnp.dtype(table.dtype)
    if table.rank is not None:
        settings["encoding"] = jaxevo.low_rank(table.rank)
    if mesh is not None:
        settings["mesh"] = mesh
    if table.name == "pareto":
        settings["directions"] = directions
    if table.name in schema.PRESETS:
        optimizer = getattr(jaxevo, table.name)(**settings)
    else:
        optimizer = _load_optimizer(table.name, settings)
    return optimizer if table.budget is None else optimizer.replace(budget=np.float32(table.budget))


def build_mesh(table: schema.MeshTable | None) -> Mesh | None:
    """A mesh of the first devices. Several processes use all of theirs, by default for members."""
    sizes, devices = {} if table is None else table.get_values(), jax.devices()
    is_shared = jax.process_count() > 1
    if not (sizes or is_shared):
        return None
    sizes = sizes or {"members": len(devices)}
    expected = math.prod(sizes.values())
    if expected > len(devices) or (is_shared and expected < len(devices)):
        raise ValueError(f"optimizer.mesh takes {expected} devices, but JAX has {len(devices)}.")
    return Mesh(np.array(devices[:expected]).reshape(*sizes.values()), tuple(sizes))


def _load_optimizer(reference: str, settings: dict[str, Any]) -> jaxevo.Optimizer:
    found = user_code.load_value(reference)
    if isinstance(found, jaxevo.Optimizer) and settings:
        raise ValueError(
            f"{reference} is already built, so it cannot take {', '.join(settings)}. "
            "Make it a function of those keywords."
        )
    optimizer = found(**settings) if callable(found) else found
    if not isinstance(optimizer, jaxevo.Optimizer):
        raise TypeError(f"{reference} must be an optimizer, or a function that returns one.")
    return optimizer
