"""An evolution strategy for large models and policies: mirrored pairs of seeds around one mean.

A generation's step is applied at the start of the next one, so that the stored rows and their
scores always describe members around the stored mean.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxevo.common.rounding import round_to_dtype
from jaxevo.core.contracts import (
    Arrays,
    Candidates,
    Distribution,
    Info,
    Injection,
    Members,
    Scores,
    Start,
    Strategy,
    StrategyContext,
    StrategyState,
)
from jaxevo.encodings.seeds import SEED, SeedBase, SeedEncoding, create_rows
from jaxevo.kernels import random
from jaxevo.kernels.population import promote_to_float32, select_tree
from jaxevo.strategies.slope_rule import SlopeRule
from jaxevo.strategies.step_rule import PairScores, Step, StepRule

_DESCENT = optax.sgd(1.0)  # The default's gradient is already scaled to a step.


class MirroredState(NamedTuple):
    step: Step  # the next one
    adaptation: Any  # of the step rule
    residuals: list[Array | None]  # the rounding error of each leaf of 16 bits
    optimizer: optax.OptState


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MirroredStrategy(Strategy):
    """It needs `SeedEncoding`. See `jaxevo.mirrored` and `jaxevo.episodic`."""

    guide: optax.GradientTransformation | None = None
    rule: StepRule = dataclasses.field(default_factory=SlopeRule)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.rule.name, "guide": self.guide and "optax"}

    def init_state(self, key: Array, start: Start, context: StrategyContext) -> StrategyState:
        (mean, zeros), size = start.members.shared, start.population_size
        seeds = _sample_seeds(key, context.spec.encoding.count_pairs(size))
        step = Step(seeds, jnp.zeros(len(seeds), zeros.dtype), zeros, zeros[0])
        residuals = [jnp.zeros_like(x, jnp.bfloat16) if x.itemsize < 4 else None for x in mean]
        internal = self._create_state(mean, step, residuals)
        base = SeedBase(mean, self._compute_deviations(internal, context))
        state = StrategyState.create(Members(create_rows(seeds, size), base), internal)
        # The mean moves on, so the best member of all time needs its own copy of it.
        best = state.best if context.spec.rescore else state.best._replace(shared=base)
        return state._replace(best=best)

    def get_distribution(self, state: StrategyState, context: StrategyContext) -> Distribution:
        """The mean is that of the latest generation, without the pending step."""
        mean, info = state.population.shared.mean, {"step_size": state.internal.adaptation.sigma}
        return Distribution(mean, self._compute_deviations(state.internal, context), info=info)

    def reset_adaptation(self, state: StrategyState) -> StrategyState:
        step = state.internal.step._replace(length=jnp.zeros_like(state.internal.step.length))
        mean, residuals = state.population.shared.mean, state.internal.residuals
        return state._replace(internal=self._create_state(mean, step, residuals))

    def propose_candidates(
        self,
        keys: Array,
        state: StrategyState,
        context: StrategyContext,
        injection: Injection | None,
    ) -> tuple[Candidates, StrategyState]:
        mean, internal = self._apply_step(state.population.shared.mean, state.internal, context)
        previous = internal.step.seeds
        fresh = _sample_seeds(keys[0], len(previous))
        seeds = self.rule.choose_seeds(keys[1], internal.adaptation, previous, fresh)
        rows, fitness = (
            create_rows(seeds, len(state.fitness)),
            jnp.full_like(state.fitness, jnp.inf),
        )
        population = Members(rows, SeedBase(mean, self._compute_deviations(internal, context)))
        state = state._replace(population=population, fitness=fitness, internal=internal)
        return Candidates(rows), state

    def update_state(
        self,
        key: Array,
        state: StrategyState,
        context: StrategyContext,
        candidates: Candidates,
        scores: Scores,
    ) -> tuple[StrategyState, Info]:
        (rows, base, _), (previous, old, *_) = state.population, state.internal
        pair_count, is_noisy = len(previous.seeds), context.spec.rescore
        centre, paired = jnp.split(scores.fitness, [len(rows) - 2 * pair_count])
        seeds = rows[len(centre) :: 2, SEED]
        pairs = PairScores(seeds, paired[::2], paired[1::2], centre)
        update = self.rule.update_adaptation(old, pairs, previous, context)
        step = Step(seeds, update.slopes, base.deviations, update.length)
        if self.guide is None:  # A step to where the objective fails is reverted.
            has_failed = jnp.isinf(centre).all() & jnp.any(previous.length * previous.slopes**2 > 0)
            step = select_tree(has_failed, previous._replace(length=-previous.length), step)

        # Under noise the best member is the mean: any other would be the luckiest draw.
        index = jnp.argmax(jnp.isfinite(centre)) if is_noisy else jnp.argmin(scores.fitness)
        best = state.best.update(rows[0 if is_noisy else index], scores, index, is_noisy, base)
        internal = state.internal._replace(step=step, adaptation=update.adaptation)
        info = {"sigma": old.sigma, "learning_rate": update.learning_rate}
        return state._replace(fitness=scores.fitness, best=best, internal=internal), info

    def _create_state(self, mean: Arrays, step: Step, residuals: list[Any]) -> MirroredState:
        adaptation = self.rule.init_adaptation(step, sum(array.size for array in mean))
        optimizer = (self.guide or _DESCENT).init([*map(promote_to_float32, mean)])
        return MirroredState(step, adaptation, residuals, optimizer)

    def _compute_deviations(self, state: MirroredState, context: StrategyContext) -> Array:
        return self.rule.compute_deviations(state.adaptation, context.space.scale)

    def _apply_step(
        self, mean: Arrays, state: MirroredState, context: StrategyContext
    ) -> tuple[Arrays, MirroredState]:
        """One matrix product for each matrix gives its gradient, and optax its update."""
        (seeds, slopes, deviations, length), encoding = state.step, context.spec.encoding
        assert isinstance(encoding, SeedEncoding)
        sums = encoding.sum_perturbations(context.spec.layout, seeds, slopes)
        factors, params = length * deviations, [*map(promote_to_float32, mean)]
        if self.guide is not None:  # It gets a gradient with a root mean square of about 1.
            factors = jnp.full_like(factors, len(seeds) ** -0.5)
        parts = zip(jnp.unstack(factors), sums, params, strict=True)
        gradients = [factor.astype(x.dtype) * total.astype(x.dtype) for factor, total, x in parts]
        with jax.numpy_dtype_promotion("standard"):  # which optax's optimizers rely on
            new = (self.guide or _DESCENT).update(gradients, state.optimizer, params)
        if self.guide is not None:  # It skips a generation without any slope.
            skipped = [*map(jnp.zeros_like, params)], state.optimizer
            new = select_tree(jnp.any(length * slopes != 0), new, skipped)
        moved = [*map(_add_update, mean, state.residuals, jax.tree.leaves(new[0]))]
        return [x for x, _ in moved], state._replace(
            residuals=[x for _, x in moved], optimizer=new[1]
        )


def _add_update(array: Array, residual: Array | None, update: Array) -> tuple[Array, Array | None]:
    """Kahan's summation, in which updates below the resolution of a 16-bit leaf accumulate."""
    if residual is None:
        return array + update, None
    total = promote_to_float32(array) + (promote_to_float32(residual) + update)
    rounded = round_to_dtype(total, array.dtype, "nearest")
    return rounded.astype(array.dtype), (total - rounded).astype(residual.dtype)


def _sample_seeds(key: Array, count: int) -> Array:
    return jax.lax.bitcast_convert_type(random.bits(key, (count,)), jnp.int32)
