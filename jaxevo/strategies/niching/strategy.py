"""Find all global optima with several local searches side by side, which share an archive."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import (
    MIN_POPULATION_SIZE,
    Candidates,
    Info,
    Injection,
    Members,
    Scores,
    Solutions,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.core.search_space import SearchSpace, clip, compute_box_scale, sample_population
from jaxevo.distributions.numerics import subtract_scores
from jaxevo.kernels import random
from jaxevo.kernels.population import compute_if, select_tree
from jaxevo.strategies.niching.archive import Archive
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.episodes import Pool, advance_lanes
from jaxevo.strategies.niching.landscape import Landscape, Samples
from jaxevo.strategies.niching.lane import Phase, Source, create_lane, propose_rows, update_lane


class NichingState(NamedTuple):
    """Its rows are in latent coordinates, which for a leaf with `log=True` are logarithms."""

    pool: Pool
    normals: Array  # (lanes, pairs, D), of the proposed rows
    origin: Array  # the start, as genes
    fills_bounds: Array  # whether the user gave no scale
    reference_fitness: Array  # the lower quartile of the first finite scores


def compute_niching_size(gene_count: int, rescore: bool) -> int:
    size = _compute_lane_size(gene_count)
    return size * round(NICHING.population_size / size)


def _compute_lane_size(gene_count: int) -> int:
    return 2 * round(3 + 2 * math.log(gene_count))


def _get_lane_shape(population_size: int, gene_count: int) -> tuple[int, int]:
    """The number of lanes, and their size: the divisor that is nearest to the preferred size."""
    preferred = _compute_lane_size(gene_count)
    sizes = [x for x in range(MIN_POPULATION_SIZE, population_size + 1) if not population_size % x]
    size = min(sizes, key=lambda x: abs(math.log(x / preferred)))
    return population_size // size, size


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NichingStrategy(Strategy):
    """The population is the latest generation, in which each lane has consecutive rows."""

    tolerance: Any
    capacity: int = dataclasses.field(metadata={"static": True})
    handles_types = handles_violation = reports_improvement = True

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        """The first generation is the initial population."""
        _check_search(context)
        population, landscape = state.population.rows, self._get_landscape(state, context)
        lane_count, size = _get_lane_shape(*population.shape)
        rows, normals = jax.vmap(lambda key, lane: propose_rows(key, lane, landscape, size))(
            random.split(keys[0], lane_count), state.internal.pool.lanes
        )
        rows = _convert_to_genes(rows.reshape(population.shape), state, context)
        rows = jnp.where(context.generation == 0, population, rows)
        return Candidates(rows), state._replace(internal=state.internal._replace(normals=normals))

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        rows, internal, index = candidates.rows, state.internal, scores.find_best_index()
        samples = Samples.create(_convert_to_latent(rows, context), scores)
        reference = internal.reference_fitness
        reference = compute_if(reference == jnp.inf, samples.compute_quartile, reference)
        state = state._replace(
            population=state.population._replace(rows=rows),
            fitness=samples.fitness,
            best=state.best.update(rows[index], scores, index, False),
            internal=internal._replace(reference_fitness=reference),
        )
        landscape, (lanes, archive, costs) = self._get_landscape(state, context), internal.pool
        shape = _get_lane_shape(*rows.shape)
        is_sampling = (lanes.phase == Phase.SAMPLE) & lanes.sampler.uses_steepness
        steepness = compute_if(
            is_sampling.any(),
            lambda: archive.estimate_steepness(landscape, samples),
            jnp.zeros(len(rows), jnp.float32),
        )
        samples, steepness = jax.tree.map(
            lambda x: x.reshape(*shape, *x.shape[1:]), (samples, steepness)
        )
        costs += jax.nn.one_hot(lanes.source, len(Source), dtype=costs.dtype).sum(0)
        update_lanes = jax.vmap(update_lane, (0, 0, 0, 0, None, None))
        lanes = update_lanes(lanes, internal.normals, samples, steepness, archive, landscape)
        pool = advance_lanes(key, Pool(lanes, archive, costs), landscape)

        old_count, count = (x.count_solutions(landscape) for x in (archive, pool.archive))
        has_best = (state.best.fitness < jnp.inf).astype(count.dtype)
        info = {"solution_count": jnp.maximum(count, has_best), "improved": count > old_count}
        return state._replace(internal=state.internal._replace(pool=pool)), info

    def get_solutions(self, state: StrategyState, context: StrategyContext) -> Solutions:
        """Best first. Until a search has converged at the best fitness, it is the best member."""
        landscape, archive = self._get_landscape(state, context), state.internal.pool.archive
        fitness = jnp.where(archive.optima.is_solution(landscape), archive.optima.fitness, jnp.inf)
        order = jnp.argsort(fitness)
        rows, fitness = _convert_to_genes(archive.optima.row[order], state, context), fitness[order]
        with_best = rows.at[0].set(state.best.row), fitness.at[0].set(state.best.fitness)
        rows, fitness = select_tree(fitness[0] == jnp.inf, with_best, (rows, fitness))
        members = state.population._replace(rows=rows)
        return Solutions(members, fitness, fitness < jnp.inf, archive.count_dropped(landscape))

    def get_config(self) -> dict[str, Any]:
        return {"name": "niching", "capacity": self.capacity}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        _check_search(context)
        rows, size = clip(start.members.rows, *context.space[1:]), start.population_size
        if rows.ndim == 1:
            origin = _convert_to_latent(rows, context)
            space = _get_latent_space(context, origin, start.fills_bounds)
            samples = sample_population(key, origin, size, space, True)
            if types := context.spec.layout.types:
                samples = clip(types.convert_from_latent(samples, rows[None]), *context.space[1:])
            rows = samples.at[0].set(rows)
        state = StrategyState.create(Members(rows.astype(start.dtype), start.members.shared))
        return self._create_internal(
            state, jnp.array(start.fills_bounds), context.spec.constraint_count
        )

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        count = state.internal.pool.lanes.search.constraint_count
        return self._create_internal(state, state.internal.fills_bounds, count)

    def _create_internal(
        self, state: StrategyState, fills_bounds: Array, constraint_count: int
    ) -> StrategyState:
        origin, fitness = state.best.row, jnp.full_like(state.best.fitness, jnp.inf)
        lane_count, size = _get_lane_shape(*state.population.rows.shape)
        lane = create_lane(origin, fitness, self.capacity, constraint_count)
        lanes = jax.tree.map(lambda x: jnp.broadcast_to(x, (lane_count, *x.shape)), lane)
        archive = Archive.create(self.capacity, origin, fitness)
        pool = Pool(lanes, archive, jnp.zeros(len(Source), jnp.float32))
        normals = jnp.zeros((lane_count, (size + 1) // 2, origin.size), origin.dtype)
        return state._replace(internal=NichingState(pool, normals, origin, fills_bounds, fitness))

    def replace_scores(
        self, state: StrategyState, context: StrategyContext, scores: Scores, best_scores: Scores
    ) -> StrategyState:
        """Clear the archive, unless the scores differ only by rounding, as on another device."""
        landscape = self._get_landscape(state, context)

        def is_unchanged(old: Array, new: Scores) -> Array:
            new_fitness = Samples.create(old, new).fitness
            margin = landscape.compute_margin(old, jnp.full_like(old, jnp.inf))
            return jnp.all(abs(subtract_scores(old, new_fitness)) <= margin)

        is_same = is_unchanged(state.fitness, scores) & (state.best.fitness < jnp.inf)
        is_same &= is_unchanged(state.best.fitness[None], best_scores)
        changed = self.reset_adaptation(state.replace_scores(scores, best_scores))
        changed = changed._replace(fitness=Samples.create(state.fitness, scores).fitness)
        return select_tree(is_same, state, changed)

    def _get_landscape(self, state: StrategyState, context: StrategyContext) -> Landscape:
        origin, best_row = (
            _convert_to_latent(row, context) for row in (state.internal.origin, state.best.row)
        )
        scale, lower, upper = _get_latent_space(context, origin, state.internal.fills_bounds)
        best_fitness = state.best.fitness
        fitness_scale = subtract_scores(state.internal.reference_fitness, best_fitness)
        fitness_scale = jnp.where(jnp.isfinite(fitness_scale), fitness_scale, 0)
        tolerance = jnp.asarray(self.tolerance, best_fitness.dtype)
        return Landscape(
            scale, lower, upper, origin, best_row, best_fitness, fitness_scale, tolerance
        )


def _check_search(context: StrategyContext) -> None:
    spec, types = context.spec, context.spec.layout.types
    if spec.rescore:
        raise ValueError(
            "niching cannot rescore, because it needs an objective without noise: it compares "
            "scores down to their rounding errors. Average over fixed samples in the objective. "
            "If the objective is deterministic, pass niching(rescore=False)."
        )
    if spec.gene_count > NICHING.max_genes:
        raise ValueError(
            f"niching searches at most {NICHING.max_genes} genes, but params has "
            f"{spec.gene_count:,}. Select fewer with mask, or use adaptive."
        )
    if types and (kinds := {segment.kind for segment in types.segments} - {"real"}):
        raise ValueError(
            f"niching needs continuous genes, but params has a leaf of the kind {min(kinds)!r}. "
            "Run niching for each of its values, or use adaptive."
        )


def _get_latent_space(context: StrategyContext, like: Array, fills_bounds: Any) -> Any:
    """A vector each of scales, lower and upper bounds. All optima between two bounds count, so
    those set the scale even where a search for one optimum would stay near its start.
    """
    types = context.spec.layout.types
    space = types.get_latent_space(context.space) if types else context.space
    scale, lower, upper = (
        jnp.full_like(like, default if value is None else value)
        for value, default in zip(space, (1, -jnp.inf, jnp.inf), strict=True)
    )
    box_scale = compute_box_scale(lower, upper)
    has_box = fills_bounds & (box_scale / NICHING.max_box_scale < scale) & (box_scale > 0)
    return SearchSpace(jnp.where(has_box, box_scale, scale), lower, upper)


def _convert_to_latent(rows: Array, context: StrategyContext) -> Array:
    types = context.spec.layout.types
    return types.convert_to_latent(rows) if types else rows


def _convert_to_genes(rows: Array, state: StrategyState, context: StrategyContext) -> Array:
    if types := context.spec.layout.types:
        rows = types.convert_from_latent(rows, state.best.row[None])
    return clip(rows, *context.space[1:])
