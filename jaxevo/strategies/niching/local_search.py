"""A CMA-ES run in one basin, which stops as soon as it cannot add a solution."""

import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.distributions import cma
from jaxevo.distributions.numerics import subtract_scores
from jaxevo.kernels.population import select_tree
from jaxevo.kernels.ranking import compute_ranks
from jaxevo.strategies.constrained.lagrangian import AugmentedLagrangian, LagrangianWeights
from jaxevo.strategies.constrained.merit import Generation
from jaxevo.strategies.niching.archive import Optimum
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.landscape import Landscape, Samples

_MERIT = AugmentedLagrangian(curvature=2.0, has_restarts=False, margin=NICHING.constraint_margin)
_MAX_SIGMA = 1e6  # scales: a search with longer steps has diverged


class Status(enum.IntEnum):
    RUNNING = 0
    STOPPED = 1  # at an optimum for the archive
    DISPLACED = 2  # at a worse optimum than its best sample
    DISCARDED = 3  # near a known optimum, or at the edge of a taboo region


class Progress(NamedTuple):
    """The recent scores of a search."""

    variation: Array  # a moving average of the distance from the best sample to the median
    median: Array  # a moving average too
    lowest_median: Array
    stagnation_count: Array  # generations since `lowest_median`
    flat_count: Array  # consecutive generations with a negligible variation
    failure_count: Array  # consecutive generations in which every sample failed
    lowest_violation: Array  # of a median sample
    reference_sigma: Array  # at the last test of smoothness, like the next
    reference_variation: Array


class LocalSearch(NamedTuple):
    distribution: cma.CmaState
    status: Array
    age: Array  # generations
    start: Array
    initial_sigma: Array  # in scales
    free_sigma: Array  # the largest since a taboo region or the anchor last held the search
    accumulation_factor: Array  # where the objective is rugged
    duplicate_ratio: Array  # a random factor of the distance that `detect_duplicate` requires
    is_anchored: Array  # whether the mean stays at the start, because no sample is better yet
    is_elitist: Array  # whether it began so
    taboo_rows: Array  # (M, D)
    taboo_radii: Array  # (M,), 0 for none
    progress: Progress
    weights: LagrangianWeights | None  # with constraints

    @classmethod
    def create(
        cls,
        start: Array,
        sigma: Array,
        scale: Array,
        fitness: Array,
        taboo_count: int,
        constraint_count: int,
    ) -> "LocalSearch":
        one, zero, false = jnp.ones_like(sigma), jnp.int32(0), jnp.array(False)
        distribution = cma.init_distribution(start, sigma * scale, one)
        unknown = jnp.full_like(fitness, jnp.inf)
        progress = Progress(unknown, unknown, unknown, zero, zero, zero, unknown, sigma, unknown)
        weights = _MERIT.init_weights(constraint_count, fitness.dtype)
        return cls(
            distribution=distribution,
            status=zero,
            age=zero,
            start=start,
            initial_sigma=sigma,
            free_sigma=sigma,
            accumulation_factor=one,
            duplicate_ratio=one,
            is_anchored=false,
            is_elitist=false,
            taboo_rows=jnp.tile(start, (taboo_count, 1)),
            taboo_radii=jnp.zeros(taboo_count, start.dtype),
            progress=progress,
            weights=weights if constraint_count else None,
        )

    @property
    def constraint_count(self) -> int:
        return 0 if self.weights is None else self.weights.multipliers.shape[-1]

    def replace_accumulation(self, factor: Array) -> "LocalSearch":
        distribution = self.distribution._replace(accumulation_factor=factor)
        return self._replace(distribution=distribution, accumulation_factor=factor)

    def compute_sigma(self, scale: Array) -> Array:
        """The root mean square of the genes' deviations, in units of `scale`."""
        factor = self.distribution.factor / scale[:, None]
        return jnp.sqrt(jnp.sum(factor**2) / len(factor))

    def update(
        self, landscape: Landscape, normals: Array, samples: Samples, optimum: Optimum
    ) -> tuple["LocalSearch", Optimum]:
        """One generation. `optimum` already has the best of `rows`, if that is an improvement."""
        sigma, old, rows = self.compute_sigma(landscape.scale), self.distribution, samples.rows
        ranks, lowest, initial_sigma = (
            samples.compute_ranks(),
            samples.fitness.min(),
            self.initial_sigma,
        )
        progress, is_tied = self._update_progress(landscape, samples, ranks)

        weights, ranks = self._rank_by_merit(samples) if samples.raw else (None, ranks)
        taboo_distances = landscape.compute_distances(rows[:, None], self.taboo_rows)
        depths = jnp.max(self.taboo_radii[None] - taboo_distances, 1)
        constant, per_gene = NICHING.taboo_generations
        is_taboo = (depths > 0) & (self.age < constant + per_gene * rows.shape[1])
        ranks = compute_ranks(jnp.where(is_taboo, len(rows) + depths, ranks.astype(depths.dtype)))
        is_local = (old.accumulation_factor <= 1) & (sigma < NICHING.local_sigma * initial_sigma)
        new = cma.update_distribution(old, normals, ranks, is_local)
        is_anchored = self.is_anchored & (lowest > optimum.fitness)
        retreated = old._replace(factor=NICHING.backtrack_factor * old.factor)
        new = select_tree(is_anchored | samples.has_failed.all(), retreated, new)
        is_held = is_anchored | is_taboo.any()
        search = self._replace(
            free_sigma=jnp.where(is_held, sigma, jnp.maximum(self.free_sigma, sigma)),
            distribution=new,
            age=self.age + 1,
            is_anchored=is_anchored,
            progress=progress,
            weights=weights,
        )._adapt_accumulation(sigma)

        exceeds_gap = progress.variation >= landscape.compute_gap(optimum.fitness)
        # Once one gene's steps are rounded away, the variation no longer shows that gene's error.
        is_rounded = jnp.any(old.deviation < jnp.finfo(old.mean).eps * abs(old.mean))
        keeps_uncertainty = is_tied | (is_rounded & (optimum.uncertainty > 0))
        optimum = optimum._replace(
            uncertainty=jnp.where(keeps_uncertainty, optimum.uncertainty, progress.variation),
            step_size=jnp.where(exceeds_gap, sigma, optimum.step_size),
        )
        status, has_converged = search._get_status(landscape, sigma, lowest, optimum)
        has_stalled = (sigma < NICHING.taboo_collapse * initial_sigma) | (status != Status.RUNNING)
        is_discarded = (
            (is_taboo.any() & has_stalled)
            | (depths.min() > (1 - NICHING.taboo_core) * self.taboo_radii.max())
            | (progress.failure_count >= NICHING.max_failed_generations)
            | ~(sigma < _MAX_SIGMA)
        )
        status = jnp.where(is_discarded, Status.DISCARDED, status).astype(jnp.int32)
        return search._replace(status=status), optimum._replace(has_converged=has_converged)

    def compute_resolution(self, known: Optimum) -> Array:
        """The distance from a local optimum within which a better one is unlikely."""
        sigma = jnp.minimum(self.initial_sigma, NICHING.resolution * known.step_size)
        return NICHING.duplicate_step * math.sqrt(self.start.size) * sigma

    def detect_duplicate(
        self, landscape: Landscape, row: Array, known: Optimum, is_known_better: Array
    ) -> "LocalSearch":
        """Discard a search whose samples have come much closer to a known optimum."""
        distance, initial = (landscape.compute_distances(known.row, x) for x in (row, self.start))
        root = math.sqrt(row.size)
        resolution = jnp.where(
            known.is_solution(landscape),
            NICHING.duplicate_step * root * self.initial_sigma,
            self.compute_resolution(known),
        )
        limit = self.duplicate_ratio * (NICHING.duplicate_distance * initial + resolution)
        is_close = distance + root * self.compute_sigma(landscape.scale) < limit
        status = jnp.where(is_close & is_known_better, Status.DISCARDED, self.status)
        return self._replace(status=status.astype(jnp.int32))

    def _rank_by_merit(self, samples: Samples) -> tuple[LagrangianWeights, Array]:
        """New weights, and the ranks. By feasibility, the steps would collapse on a boundary."""
        raw, old = samples.raw, self.weights
        assert raw is not None
        assert old is not None
        generation = Generation(raw, raw, self.age, self.progress.stagnation_count)
        weights = select_tree(samples.has_failed.all(), old, _MERIT.update_weights(old, generation))
        return weights, compute_ranks(_MERIT.compute_merits(weights, raw))

    def _update_progress(
        self, landscape: Landscape, samples: Samples, ranks: Array
    ) -> tuple[Progress, Array]:
        """The progress, and whether the samples show no variation."""
        old, fitness = self.progress, samples.fitness
        count = jnp.sum(fitness < jnp.inf, dtype=ranks.dtype)
        is_upper = ranks >= jnp.minimum(len(ranks) // 2, count - 1)
        median = jnp.min(fitness, where=is_upper, initial=jnp.inf)
        variation, is_measured = subtract_scores(median, fitness.min()), count > 1
        violation = old.lowest_violation
        if samples.violation is not None:
            violation = jnp.min(samples.violation, where=ranks >= len(ranks) // 2, initial=jnp.inf)

        def smooth(average: Array, value: Array, smoothed: Array) -> Array:
            return jnp.where(is_measured, jnp.where(average < jnp.inf, smoothed, value), average)

        # A geometric mean forgets a huge penalty, and follows a fast convergence.
        geometric = jnp.sqrt(old.variation) * jnp.sqrt(variation)
        geometric = jnp.where(geometric > 0, geometric, old.variation / 2 + variation / 2)
        is_rounding = variation <= 2 * float(jnp.finfo(median.dtype).eps) * abs(median)
        is_small = variation <= NICHING.converged_variation * landscape.fitness_scale
        sigma = self.compute_sigma(landscape.compute_local_scale(self.distribution.mean))
        is_flat = is_rounding | (is_small & (sigma <= NICHING.converged_sigma))
        median = smooth(old.median, median, old.median / 2 + median / 2)
        has_improved = (median < old.lowest_median) | (violation < old.lowest_violation)
        progress = old._replace(
            variation=smooth(old.variation, variation, geometric),
            median=median,
            lowest_median=jnp.minimum(old.lowest_median, median),
            stagnation_count=jnp.where(has_improved, 0, old.stagnation_count + 1),
            flat_count=jnp.where(is_flat & is_measured, old.flat_count + 1, 0),
            failure_count=jnp.where(samples.has_failed.all(), old.failure_count + 1, 0),
            lowest_violation=jnp.minimum(old.lowest_violation, violation),
        )
        return progress, variation == 0

    def _adapt_accumulation(self, sigma: Array) -> "LocalSearch":
        """A smooth basin needs no large population. There the variation falls as sigma²."""
        distribution, progress = self.distribution, self.progress
        is_due = sigma * NICHING.smoothness_interval < progress.reference_sigma
        reference = progress.reference_variation
        is_smooth = progress.variation * NICHING.smooth_variation_ratio < reference
        accumulation = jnp.where(is_smooth, 1, self.accumulation_factor)
        accumulation = jnp.where(is_due, accumulation, distribution.accumulation_factor)
        # The slow mean of an accumulating search lengthens its path, and so inflates its steps.
        limit = NICHING.max_accumulated_sigma * self.initial_sigma
        shrinkage = jnp.where((accumulation > 1) & (sigma > limit), limit / sigma, 1)
        distribution = distribution._replace(
            factor=shrinkage * distribution.factor, accumulation_factor=accumulation
        )
        is_reset = is_due | (reference == jnp.inf) | (sigma > progress.reference_sigma)
        reset = progress._replace(
            stagnation_count=jnp.where(is_due, 0, progress.stagnation_count),
            reference_sigma=jnp.minimum(sigma, self.initial_sigma),
            reference_variation=progress.variation,
        )
        progress = select_tree(is_reset, reset, progress)
        return self._replace(distribution=distribution, progress=progress)

    def _get_status(
        self, landscape: Landscape, sigma: Array, lowest: Array, optimum: Optimum
    ) -> tuple[Array, Array]:
        """The status, and whether the search has converged."""
        progress, accumulation = self.progress, self.distribution.accumulation_factor
        limit = (NICHING.stagnation_limit + self.start.size) * accumulation
        is_stagnant = progress.stagnation_count.astype(limit.dtype) > limit
        is_flat = progress.flat_count >= NICHING.flat_generations
        has_converged = is_flat | (is_stagnant & (sigma < NICHING.stalled_sigma))

        # A small gap may be the remainder of an ill-conditioned basin, so it gets more time.
        ratio = NICHING.gap_ratio * jnp.sqrt(jnp.minimum(landscape.compute_relative_gap(lowest), 1))
        excess = landscape.compute_gap(lowest) - landscape.tolerance
        is_inferior = (progress.variation < ratio * excess) & (sigma < self.free_sigma / 2)

        displacement = subtract_scores(lowest, optimum.fitness)
        margin = landscape.compute_margin(optimum.fitness, optimum.uncertainty)
        is_displaced = (displacement > margin + NICHING.displacement * progress.variation) & (
            lowest < jnp.inf
        )
        status = jnp.where(is_displaced & ~self.is_elitist, Status.DISPLACED, Status.STOPPED)
        is_running = ~(has_converged | is_stagnant | (is_inferior & (lowest < jnp.inf)))
        return jnp.where(is_running, Status.RUNNING, status), has_converged & ~is_displaced
