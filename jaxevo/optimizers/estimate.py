"""What a search needs, from shapes alone: its memory, and the leaves that it must build."""

from typing import Any

import jax

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.state import State
from jaxevo.evaluation.objective import Objective, ObjectiveSpec
from jaxevo.evaluation.scorers import create_scorer
from jaxevo.kernels import random
from jaxevo.optimizers.memory import Memory, compute_memory, count_bytes
from jaxevo.optimizers.optimizer import Optimizer


def estimate_memory(
    optimizer: Optimizer, params: PyTree, objective: Objective | None = None, *args: Any
) -> Memory:
    """The memory of a search whose state is donated, as `minimize` does. Nothing is allocated.

    `params` and `args` need only shapes and dtypes. With an `objective`, the generation is compiled
    and the objective's own arrays count too.

    >>> import jax, jaxevo
    >>> weights = jax.ShapeDtypeStruct((10**7,), "float32")
    >>> round(jaxevo.estimate_memory(jaxevo.published(128), weights).state / 1e9)
    5
    """
    state = _create_abstract_state(optimizer, params)
    memory = compute_memory(state, optimizer.chunk_size)
    if objective is None:
        return memory

    def run_step(state: State, data: list[Any]) -> State:
        state = state.spec.sharding.shard_state(state)
        return optimizer.step(state, objective, *static_args.combine_arrays(data))[0]

    data, static_args = pytrees.partition_tree(args)
    analysis = jax.jit(run_step, donate_argnums=0).lower(state, data).compile().memory_analysis()
    assert analysis is not None
    return memory._replace(working=analysis.temp_size_in_bytes + count_bytes(data))


def find_materialized_leaves(
    optimizer: Optimizer, params: PyTree, objective: Objective, *args: Any, has_aux: bool = False
) -> list[str]:
    """The names of the matrices that are built for each member, which is slow for a large one.

    `mirrored` and `low_rank` share a matrix between members, unless the objective applies an
    operation to it that has no low-rank rule. Vectors and tiny matrices are never shared, and are
    not listed. Dense genes share nothing, so then every searched leaf is listed. `params` and
    `args` need only shapes and dtypes.

    >>> import jax, jax.numpy as jnp, jaxevo
    >>> params = {name: jax.ShapeDtypeStruct((64, 64), "float32") for name in ("u", "v")}
    >>> def loss(params):
    ...     return (jnp.ones(64) @ params["u"] @ jnp.tanh(params["v"])).sum()
    >>> jaxevo.find_materialized_leaves(jaxevo.mirrored(), params, loss)
    ['v']
    """
    state = _create_abstract_state(optimizer, params)
    data, static_args = pytrees.partition_tree(args)
    flags = [True] * len(state.spec.layout.searched)

    def trace_scorer(state: State, data: list[Any]) -> None:
        with state.spec.sharding.use_auto_axes((state, data)) as (state, data):
            spec = ObjectiveSpec(objective, static_args.combine_arrays(data), has_aux)
            if program := create_scorer(spec, random.wrap_key(state.key), state).program:
                flags[:] = program.materialized

    jax.eval_shape(trace_scorer, state, data)
    return [leaf.name for leaf, flag in zip(state.spec.layout.searched, flags, strict=True) if flag]


def _create_abstract_state(optimizer: Optimizer, params: PyTree) -> State:
    arrays, static_tree = pytrees.partition_tree(params)
    state = jax.eval_shape(lambda x: optimizer.init(0, static_tree.combine_arrays(x)), arrays)
    # Tracing hides the sharding of `params`.
    sharding = optimizer.specialize(state).resolve_sharding(state.spec.layout, params)
    return state.replace_spec(sharding=sharding)
