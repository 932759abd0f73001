"""The one generation behind every interface: propose, evaluate, update."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import (
    AUXILIARY_SLOTS,
    Batch,
    Candidates,
    Evaluator,
    Info,
    Injection,
    Members,
    Scores,
    Strategy,
    StrategyState,
)
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import Counter, State
from jaxevo.kernels import random

# A generation's keys: the state's next one, five for the proposal, the objective's, the update's.
_KEY_COUNT = 8


def run_generation(
    strategy: Strategy,
    evaluator: Evaluator,
    state: State,
    batch: Batch = (),
    injection: Injection | None = None,
    labels: Array | None = None,
) -> tuple[State, Info, Candidates, Scores]:
    """Only the first and the last step are compiled here, so a changed objective is never stale."""
    state, candidates, key = _propose_on_mesh(state, strategy, injection)
    scores = evaluator.evaluate_members(key, state, get_groups(state, candidates), batch)
    return *_update_on_mesh(state, strategy, candidates, scores, labels), candidates, scores


def get_groups(state: State, candidates: Candidates) -> list[Members]:
    """The members that a generation evaluates. They are never concatenated."""
    groups = [state.population, state.population._replace(rows=candidates.rows)]
    return groups[-state.spec.group_count :]


def propose_candidates(
    state: State, strategy: Strategy, injection: Injection | None = None
) -> tuple[State, Candidates, Array]:
    """The state, the candidates, and a key for the objective."""
    keys = random.split(random.wrap_key(state.key), _KEY_COUNT)
    if state.observations:
        state = state.replace(observations=state.observations.apply_pending())
    before, context = state.strategy, state.context
    candidates, after = strategy.propose_candidates(keys[1:6], before, context, injection)
    return state.replace(key=jax.random.key_data(keys[0]), strategy=after), candidates, keys[6]


def update_state(
    state: State,
    strategy: Strategy,
    candidates: Candidates,
    scores: Scores,
    labels: Array | None = None,
) -> tuple[State, Info]:
    """The next state and its reports, given scores in the objective's own sign.

    With `labels`, the caller's index of each score, the reports include the survivors' lineage.
    """
    if len(scores.aux) > AUXILIARY_SLOTS:
        raise ValueError(
            f"objective gave {len(scores.aux)} scalar auxiliaries; the limit is {AUXILIARY_SLOTS}."
        )
    key, generation = random.split(random.wrap_key(state.key), _KEY_COUNT)[-1], state.generation + 1
    signed = state.normalize_scores(scores)
    context = state.context._replace(tracks_lineage=labels is not None)
    sampled = strategy.get_distribution(state.strategy, context)

    def update_strategy(before: StrategyState, scores: Scores) -> tuple[StrategyState, Info]:
        return strategy.update_state(key, before, context, candidates, scores)

    if state.observations:
        after, reports, is_rescored = _track_best_score(update_strategy, state.strategy, signed)
        observations = state.observations.record_generation(scores.statistics, is_rescored)
        state = state.replace(observations=observations)
    else:
        after, reports = update_strategy(state.strategy, signed)
    if labels is not None:
        reports = _report_lineage(reports, labels)

    count = state.candidate_count if scores.evaluation_count is None else scores.evaluation_count
    state = state.replace(strategy=after, generation=generation).add_evaluations(count)
    # True, in a form that shares the counter's kernel on a GPU. A constant would cost a copy.
    state = state.replace_strategy(is_evaluated=jnp.bitwise_or(*state.evaluation_count) > 0)
    mean_fitness = jnp.mean(state.fitness, where=jnp.isfinite(state.fitness))
    info = {
        "generation": generation,
        "evaluations": _saturate_count(state.evaluation_count),
        "best_fitness": state.apply_sign(state.best.fitness),
        "mean_fitness": state.apply_sign(mean_fitness),
        "failures": jnp.sum(jnp.isinf(signed.fitness), dtype=jnp.int32),
        **({} if state.best.violation is None else {"violation": state.best.violation}),
        **(sampled.info if sampled and sampled.info else {}),
        **reports,
    }
    names = [f"aux/{name}" if name in info else name for name in scores.aux]
    return state, info | dict(zip(names, state.best.aux[: len(names)], strict=True))


_propose_on_mesh, _update_on_mesh = jit_on_mesh(propose_candidates), jit_on_mesh(update_state)


def _report_lineage(reports: Info, labels: Array) -> Info:
    """Child i comes from parent i. Without rescoring, only the children have labels."""
    if (survivors := (reports := dict(reports)).pop("survivors", None)) is None:
        raise ValueError(
            "lineage=True needs a genetic search. The members of mirrored, and of adaptive on a "
            "large search without crossing_share, are samples that have no parent."
        )
    size = len(survivors)
    labels = jnp.pad(labels, (2 * size - len(labels), 0), constant_values=-1)
    return reports | {"parent_indices": survivors % size, "candidate_indices": labels[survivors]}


def _track_best_score(
    update: Callable[[StrategyState, Scores], tuple[StrategyState, Info]],
    before: StrategyState,
    scores: Scores,
) -> tuple[StrategyState, Info, Array]:
    """The result of `update`, and whether the best member's score is one of `scores`.

    A strategy keeps auxiliaries with their score, so an extra one marks the new scores.
    """
    before = before._replace(best=before.best._replace(aux=jnp.pad(before.best.aux, (1, 0))))
    marker = {"": jnp.ones_like(scores.fitness)}  # No auxiliary has an empty name.
    after, reports = update(before, scores._replace(aux=marker | scores.aux))
    aux = after.best.aux
    return after._replace(best=after.best._replace(aux=aux[1:])), reports, aux[0] > 0


def _saturate_count(words: Counter) -> Array:
    """A two-word count as one integer. Without 64-bit mode it stops at 2**31 - 1."""
    low, high = (word.astype(int) for word in words)
    if low.dtype.itemsize == 8:
        return low + (high << 32)
    return jnp.where((low < 0) | (high != 0), jnp.iinfo(low.dtype).max, low)
