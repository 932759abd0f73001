"""An optimizer as an optax transformation, for training loops that already have one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxevo.common import model_libraries, pytrees, validation
from jaxevo.common.model_libraries import Role
from jaxevo.common.pytrees import PyTree
from jaxevo.common.rounding import round_to_dtype
from jaxevo.common.running_statistics import Observed
from jaxevo.core.batches import check_per_pair
from jaxevo.core.contracts import Arrays, Injection
from jaxevo.core.domains import has_typed_leaves
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.encodings.fixed_columns import expand_genes
from jaxevo.evaluation.objective import Objective, ObjectiveSpec
from jaxevo.evaluation.staleness import refresh_stale_scores
from jaxevo.evaluation.traced import TracedEvaluator
from jaxevo.optimizers.ask_tell import have_different_values
from jaxevo.optimizers.flax_serialization import register_state_with_flax
from jaxevo.optimizers.generation import run_generation
from jaxevo.optimizers.optimizer import Optimizer


class EvolutionState(NamedTuple):
    """The state of `as_optax`."""

    search: State  # for `Optimizer.best` and `Optimizer.population`
    expected: Arrays  # the searched leaves once the last update is applied


def as_optax(optimizer: Optimizer, key: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """One generation for each `update(grads, state, params, value_fn=...)`.

    The updates take `params` to the best member, up to rounding that never crosses a bound. They
    are zero for leaves that are not searched. `grads` is ignored and may be None. If anything else
    has changed the searched leaves since the last update was applied, their new value competes in
    this generation.

    `value_fn(params)` scores one member. It also gets the extra arguments of `update` that it
    names, and a key as any objective does. Inside `optax.partition`, which hides the other groups'
    leaves, pass `all_params=params` too, and `value_fn` gets full models.

    >>> import jax.numpy as jnp, jaxevo, optax
    >>> params, tx = jnp.ones(3), jaxevo.as_optax(jaxevo.published(32), key=0)
    >>> updates, state = tx.update(None, tx.init(params), params, value_fn=lambda x: x @ x)
    >>> params = optax.apply_updates(params, updates)
    >>> bool(params @ params < 3)
    True

    Args:
        optimizer: From `adaptive`, `mirrored`, `published` or `genetic`.
        key: A JAX random key or an integer seed.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as jaxevo.adaptive(), not {optimizer!r}.")
    if optimizer.strategy.has_solutions:
        raise ValueError(
            "as_optax moves params to one best member, but this optimizer finds a set. Use "
            "minimize, step, or ask and tell."
        )
    key = validation.parse_key(key)
    register_state_with_flax()
    state_structures = set()

    def init(params: PyTree) -> Any:
        if model_libraries.is_instance_of(params, "optax", "_ParamsPlaceholder"):
            return _create_placeholder_state(state_structures)
        if pytrees.is_array(params) and not jnp.issubdtype(params.dtype, jnp.inexact):
            raise TypeError(f"params has dtype {params.dtype}, which cannot hold an update.")
        if has_typed_leaves(params):
            raise TypeError(
                "as_optax cannot search typed leaves, since an update is added to params. Use "
                "minimize, step, or ask and tell."
            )
        params = _convert_numbers(params)
        # Each update reads any `RunningStatistics` from `params`, like the other frozen arrays.
        search = optimizer.init(key, params).replace(observations=None)
        # Copies, so that a training step may donate both the parameters and this state.
        expected, frozen = jax.tree.map(jnp.array, search.spec.layout.partition_params(params))
        state = _shard_state(search.replace_constants(frozen=frozen), expected)
        state_structures.add(jax.tree.structure(state))
        return state

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        value_fn: Objective | None = None,
        all_params: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, Any]:
        if params is None or not callable(value_fn):
            raise TypeError(
                "as_optax needs params and a function that scores them: "
                "call update(grads, state, params, value_fn=...)."
            )
        check_per_pair(extra_args.values(), is_paired=False)
        params, layout = _convert_numbers(params), state.search.spec.layout
        searched, frozen = layout.partition_params(params)
        restructure = functools.partial(_replace_arrays, layout, params)
        objective = _create_objective(value_fn, extra_args, restructure, all_params)
        evaluator = TracedEvaluator(ObjectiveSpec(objective), optimizer.chunk_size)

        search = state.search.replace_constants(frozen=frozen)
        strategy = optimizer.get_strategy(search)
        search, injection, is_stale = _inject_params(search, state.expected, searched)
        if not search.spec.rescore:
            has_other_frozen = have_different_values(frozen, state.search.constants.frozen)
            is_stale |= search.strategy.is_evaluated & has_other_frozen
            with search.spec.sharding.use_auto_axes((search, is_stale)) as (search, is_stale):
                search = refresh_stale_scores(search, strategy, evaluator, is_stale)
            search = search.spec.sharding.shard_state(search)
        search, *_ = run_generation(strategy, evaluator, search, (), injection)

        moves, expected = _compute_moves(search, searched)
        arrays = layout.merge_arrays(moves, [*map(_create_zero_update, frozen)])
        return restructure(arrays, _create_zero_update), _shard_state(search, expected)

    return optax.GradientTransformationExtraArgs(init, update)


def _shard_state(search: State, expected: Arrays) -> EvolutionState:
    sharding = search.spec.sharding
    return EvolutionState(sharding.shard_state(search), sharding.shard_tree(expected))


def _create_placeholder_state(structures: set[Any]) -> EvolutionState:
    """The state for `optax.tree.map_params`, in which no part is a copy of the parameters.

    Its structure depends on the model. Unless `init` has seen exactly one, this is a prefix.
    """
    if len(structures) != 1:
        return EvolutionState(*[0] * len(EvolutionState._fields))  # pyright: ignore
    (structure,) = structures
    return structure.unflatten([0] * structure.num_leaves)


def _convert_numbers(params: PyTree) -> PyTree:
    """Numbers become arrays, as in `optax.apply_updates`, unless they are a module's settings."""
    values, structure = jax.tree.flatten(params)
    is_number = [isinstance(value, int | float | complex | np.number) for value in values]
    if not any(is_number):
        return params
    leaves = zip(values, is_number, model_libraries.get_leaf_roles(params), strict=True)
    converted = [
        jnp.array(value) if is_scalar and role is not Role.SETTING else value
        for value, is_scalar, role in leaves
    ]
    ties = model_libraries.find_variable_ties(params)
    return model_libraries.tie_variables(structure.unflatten(converted), ties)


def _create_zero_update(leaf: Any) -> Any:
    """None is equinox's update for a leaf that nothing can be added to."""
    if pytrees.is_array(leaf):
        return None if pytrees.is_key(leaf) else jnp.zeros_like(leaf)
    return type(leaf)(0) if type(leaf) in (int, float, complex) else None


def _replace_arrays(
    layout: ParameterLayout, params: PyTree, arrays: list[Any], convert: Callable = lambda x: x
) -> PyTree:
    """`params` with other arrays, and with `convert` applied to its other leaves.

    Its structure may differ from that of `layout`: flax NNX gives `init` Variables and `update`
    plain arrays, and `jax.jit` makes arrays of a module's settings.
    """
    values, structure = jax.tree.flatten(params)
    replacements = dict(zip(layout.find_array_indices(values), arrays, strict=True))
    return structure.unflatten(
        replacements[index] if index in replacements else convert(value)
        for index, value in enumerate(values)
    )


def _compute_move(start: Array, target: Array, lower: Array, upper: Array) -> Array:
    """The update from `start` to `target`, rounded so that their sum stays within the bounds."""
    dtype, start = start.dtype, start.astype(lower.dtype)
    move = target.astype(lower.dtype) - start
    if dtype != move.dtype:
        move = round_to_dtype(move, dtype, "nearest")
    # `move` is within one unit in the last place of the exact one, so one step corrects it.
    end, move = start + move, move.astype(dtype)
    step_up, step_down = (jnp.nextafter(move, jnp.full_like(move, x)) for x in (np.inf, -np.inf))
    return jnp.select([end < lower, end > upper], [step_up, step_down], move)


@jit_on_mesh
def _compute_moves(search: State, searched: Arrays) -> tuple[Arrays, Arrays]:
    """The updates that lead to the best member, and the searched leaves after them."""
    layout, space = search.spec.layout, search.constants.space
    best, shared = search.decode_best(), search.population.shared
    searched = [start.astype(x.dtype) for start, x in zip(searched, best, strict=True)]
    if space.lower is None and space.upper is None:
        moves = jax.tree.map(jnp.subtract, best, searched)
    else:
        bounds = [
            jnp.full(search.spec.gene_count, absent if bound is None else bound, layout.dtype)
            for bound, absent in ((space.lower, -np.inf), (space.upper, np.inf))
        ]
        lower, upper = (layout.split_columns(expand_genes(shared, x)) for x in bounds)
        starts, targets = layout.convert_to_real(searched), layout.convert_to_real(best)
        moves = layout.convert_from_real([*map(_compute_move, starts, targets, lower, upper)])
    return moves, jax.tree.map(jnp.add, searched, moves)


def _create_objective(
    value_fn: Objective, extra_args: dict[str, Any], restructure: Callable, all_params: PyTree
) -> Objective:
    """`value_fn` for members, which it gets in the structure of `all_params` or of `params`."""
    if extra_args:
        named = list(inspect.signature(value_fn).parameters)[1:]
        accepted = {name: value for name, value in extra_args.items() if name in named}
        if "constraints" in extra_args.keys() - accepted.keys():
            raise TypeError("as_optax takes no constraints. Use minimize, step, or ask and tell.")
        value_fn = functools.partial(value_fn, **accepted)

    def is_hidden(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    def select_visible(own: Any, other: Any) -> Any:
        return other if is_hidden(own) else own

    @functools.wraps(value_fn, updated=())  # keeps the signature, which may have a key
    def score_member(member: PyTree, *args: Any, **kwargs: Any) -> Any:
        model = restructure(pytrees.get_arrays(member))
        if all_params is not None:
            model = jax.tree.map(select_visible, model, all_params, is_leaf=is_hidden)
        if isinstance(output := value_fn(model, *args, **kwargs), Observed):
            raise TypeError(
                "as_optax cannot merge the statistics of Observed. Return a plain fitness and "
                "update them in the training loop, or use step or minimize."
            )
        return output

    return score_member


@jit_on_mesh
def _inject_params(
    search: State, expected: Arrays, searched: Arrays
) -> tuple[State, Injection | None, Array]:
    """Apply a change that `as_optax` did not make. Also returns whether the scores are stale."""
    spec, shared = search.spec, search.population.shared
    spec.layout.check_shapes(searched, ())
    is_finite = jnp.stack([jnp.isfinite(array).all() for array in searched]).all()
    is_changed = have_different_values(searched, expected) & is_finite
    inject = spec.encoding.inject_params
    injection, shared = inject(spec.layout, shared, expected, searched, is_changed)
    if injection is not None:  # The first generation has no children for it to replace.
        is_changed &= ~search.strategy.is_evaluated
    search = search.replace_strategy(population=search.population._replace(shared=shared))
    if search.best.shared is not None:  # Otherwise the next update would revert the change.
        _, shared = inject(spec.layout, search.best.shared, expected, searched, is_changed)
        search = search.replace_strategy(best=search.best._replace(shared=shared))
    return search, injection, is_changed
