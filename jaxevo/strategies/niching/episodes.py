"""The transitions between a lane's phases. They run for one lane at a time, since they read and
write the archive: two lanes that reach one optimum in the same generation add it once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxevo.kernels import random
from jaxevo.kernels.population import select_tree
from jaxevo.strategies.niching import parents, starts
from jaxevo.strategies.niching.archive import Archive
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.landscape import Landscape
from jaxevo.strategies.niching.lane import Lane, Phase, Source
from jaxevo.strategies.niching.local_search import Status

_BEGIN_FUNCTIONS = (  # by `Source`, like the next
    starts.begin_sampling,
    starts.begin_distant_search,
    parents.begin_perturbation,
    parents.begin_differences,
)
_MIN_ENTRY_COUNTS = (0, 0, 1, 2)


class Pool(NamedTuple):
    lanes: Lane  # stacked
    archive: Archive
    costs: Array  # for each `Source`, the generations of its lanes, apart from successful episodes


def advance_lanes(key: Array, pool: Pool, landscape: Landscape) -> Pool:
    """Take each lane whose phase is finished to its next phase."""

    def advance_next(pool: Pool) -> Pool:
        index = jnp.argmax(pool.lanes.is_finished)
        lane = jax.tree.map(lambda x: x[index], pool.lanes)
        lane, pool = _advance_lane(keys[index], lane, pool, landscape)
        lane = lane._replace(is_finished=jnp.array(False))
        return pool._replace(lanes=jax.tree.map(lambda x, y: x.at[index].set(y), pool.lanes, lane))

    keys = random.split(key, len(pool.lanes.phase))
    return lax.while_loop(lambda pool: pool.lanes.is_finished.any(), advance_next, pool)


def _advance_lane(key: Array, lane: Lane, pool: Pool, landscape: Landscape) -> tuple[Lane, Pool]:
    phase, status, has_hill = lane.phase, lane.search.status, lane.test.has_hill
    has_row = lane.optimum.fitness < jnp.inf
    has_start = has_row & ((phase == Phase.SAMPLE) | ((phase == Phase.TEST_START) & has_hill))
    has_stopped = has_row & (phase == Phase.SEARCH) & (status == Status.STOPPED)
    is_displaced = has_row & (phase == Phase.SEARCH) & (status == Status.DISPLACED)
    has_optimum = has_stopped | ((phase == Phase.TEST_OPTIMUM) & has_hill)
    is_known = (phase == Phase.TEST_OPTIMUM) & ~has_hill

    has_parent = lane.parent_fitness == pool.archive.optima.fitness[lane.parent]
    is_perturbed = has_parent & (lane.source == Source.PERTURBED) & (phase == Phase.SEARCH)
    adapted = parents.adapt_perturbation(lane, pool.archive, landscape)
    pool = pool._replace(
        archive=select_tree(is_perturbed & ~lane.search.is_elitist, adapted, pool.archive)
    )

    is_tested = lane.test.is_tested & ((phase == Phase.TEST_START) | (phase == Phase.TEST_OPTIMUM))
    lane = lane._replace(test=lane.test._replace(is_tested=is_tested))
    other, needs_test = _find_test_entry(lane, pool.archive, landscape, has_start)
    needs_test &= has_start | has_optimum
    is_new = has_optimum & ~needs_test
    pool = lax.cond(
        is_new | is_known, lambda: _store_optimum(lane, pool, landscape, is_new), lambda: pool
    )

    def begin_test() -> tuple[Lane, Archive]:
        next_phase = jnp.where(has_start, Phase.TEST_START, Phase.TEST_OPTIMUM).astype(jnp.int32)
        return _begin_test(lane, archive, landscape, other)._replace(phase=next_phase), archive

    def begin_search() -> tuple[Lane, Archive]:
        return lax.cond(
            lane.source == Source.DIFFERENCE,
            lambda: parents.begin_trial_search(key, lane, archive, landscape),
            lambda: starts.begin_random_search(key, lane, archive, landscape, lane.optimum.row),
        ), archive

    def begin_refinement() -> tuple[Lane, Archive]:
        best = lane.optimum._replace(row=landscape.best_row, fitness=landscape.best_fitness)
        start = lane._replace(optimum=select_tree(is_displaced, lane.optimum, best))
        sigma = jnp.where(is_displaced, lane.optimum.step_size, NICHING.stalled_sigma) / 2
        return starts.begin_elitist_search(key, start, landscape, sigma), archive

    def begin_episode() -> tuple[Lane, Archive]:
        return _begin_episode(key, lane, pool, landscape)

    archive = pool.archive
    needs_refinement = is_displaced | _is_best_unclaimed(pool, landscape)
    action = jnp.argmax(jnp.stack([needs_test, has_start, needs_refinement, jnp.array(True)]))
    lane, archive = lax.switch(action, (begin_test, begin_search, begin_refinement, begin_episode))
    return lane, pool._replace(archive=archive)


def _is_best_unclaimed(pool: Pool, landscape: Landscape) -> Array:
    """Whether the best row is neither in the archive nor in a lane, as after a hill-valley test."""
    optima, best_fitness = pool.archive.optima, landscape.best_fitness
    is_stored = optima.is_solution(landscape._replace(tolerance=jnp.zeros_like(best_fitness))).any()
    is_held = (pool.lanes.optimum.fitness <= best_fitness) & ~pool.lanes.is_finished
    return ~is_stored & ~is_held.any() & (best_fitness < jnp.inf)


def _find_test_entry(
    lane: Lane, archive: Archive, landscape: Landscape, is_start: Array
) -> tuple[Array, Array]:
    """The next entry that may share the basin of the lane's best row, and whether there is one.

    A start is compared with the nearest better entry, a local optimum with the nearest entry, and
    a solution with several solutions.
    """
    is_solution = ~is_start & lane.optimum.is_solution(landscape)
    is_eligible = jnp.where(
        is_solution,
        archive.optima.is_solution(landscape),
        ~is_start | (archive.optima.fitness < lane.optimum.fitness),
    )
    distances = archive.compute_distances(landscape, lane.optimum.row)
    distances = jnp.where(is_eligible, distances, jnp.inf)
    untested = jnp.where(lane.test.is_tested, jnp.inf, distances)
    index = jnp.argmin(untested)
    is_near = jnp.sum(distances < untested[index]) < jnp.where(is_solution, NICHING.test_count, 1)
    return index, is_near & (untested[index] < jnp.inf)


def _begin_test(lane: Lane, archive: Archive, landscape: Landscape, index: Array) -> Lane:
    own, other = lane.optimum, archive.get_optimum(index)
    worse = jnp.maximum(own.fitness, other.fitness)
    margin = landscape.compute_margin(worse, jnp.maximum(own.uncertainty, other.uncertainty))
    min_score = jnp.minimum(own.fitness, other.fitness) - NICHING.chord_depth * margin
    test = lane.test._replace(
        entry_index=index.astype(jnp.int32),
        row=other.row,
        max_fitness=worse + margin,
        min_score=None if lane.test.min_score is None else min_score,
        is_tested=lane.test.is_tested.at[index].set(True),
    )
    return lane._replace(test=test)


def _store_optimum(lane: Lane, pool: Pool, landscape: Landscape, is_new: Array) -> Pool:
    """Add the lane's optimum, or else improve the entry whose basin it shares."""
    archive, optimum = pool.archive, lane.optimum
    free_index, has_room = archive.find_free_slot(landscape, optimum)
    index = jnp.where(is_new, free_index, lane.test.entry_index)
    old = archive.get_optimum(index)
    is_solution, was_solution = optimum.is_solution(landscape), old.is_solution(landscape)
    # Another lane may have replaced the entry since the test began.
    is_same_entry = jnp.all(old.row == lane.test.row)
    is_improved = (optimum.fitness < old.fitness) & (is_solution | ~was_solution) & is_same_entry
    is_added = is_new & has_room
    written = archive.write_optimum(landscape, index, optimum)
    added = written._replace(
        perturbation=archive.perturbation.at[index].set(parents.create_perturbation(lane, archive)),
        visit_count=archive.visit_count.at[index].set(0),
    )
    archive = select_tree(is_added, added, select_tree(~is_new & is_improved, written, archive))
    dropped = archive.record_drop(jnp.maximum(old.fitness, optimum.fitness))
    archive = select_tree(is_new & is_solution & was_solution, dropped, archive)

    is_success = is_added & (is_solution | (optimum.fitness < lane.parent_fitness))
    refund = jnp.where(is_success, lane.age, 0).astype(pool.costs.dtype)
    is_tested = pool.lanes.test.is_tested
    is_tested = is_tested.at[:, index].set(is_tested[:, index] & ~is_added)
    lanes = pool.lanes._replace(test=pool.lanes.test._replace(is_tested=is_tested))
    return Pool(lanes, archive, pool.costs.at[lane.source].subtract(refund))


def _begin_episode(
    key: Array, lane: Lane, pool: Pool, landscape: Landscape
) -> tuple[Lane, Archive]:
    """Begin an episode of the source that has spent the least of its share of the evaluations."""
    key_parent, key_source = random.split(key)
    archive = pool.archive
    is_available = jnp.array(_MIN_ENTRY_COUNTS) <= archive.is_occupied.sum()
    usage = pool.costs / jnp.array(NICHING.source_shares, pool.costs.dtype)
    source = jnp.argmin(jnp.where(is_available, usage, jnp.inf)).astype(jnp.int32)
    parent, has_parent = parents.select_parent(key_parent, archive, landscape, source)
    has_parent &= source >= Source.PERTURBED
    zero = jnp.zeros_like(lane.optimum.fitness)
    lane = lane._replace(
        phase=jnp.int32(Phase.SAMPLE),
        source=source,
        age=jnp.int32(0),
        parent=parent,
        parent_fitness=jnp.where(has_parent, archive.optima.fitness[parent], -jnp.inf),
        optimum=lane.optimum._replace(fitness=zero + jnp.inf, uncertainty=zero),
        sampler=lane.sampler._replace(remaining=jnp.int32(0), uses_steepness=jnp.array(False)),
    )
    # Without a promising parent, a source spends its share on distant starts.
    index = jnp.where(has_parent, source, jnp.minimum(source, Source.DISTANT.value))
    lane = lax.switch(index, _BEGIN_FUNCTIONS, key_source, lane, archive, landscape)
    visits = archive.visit_count.at[parent, parents.get_visit_column(source)]
    return lane, archive._replace(visit_count=visits.add(has_parent.astype(jnp.int32)))
