"""The contract by which a mirrored search turns the scores of its pairs into a step."""

from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxevo.core.contracts import StrategyContext


class Step(NamedTuple):
    """A move of the mean: minus `length` times the seeds' perturbations, weighted by `slopes`."""

    seeds: Array
    slopes: Array
    deviations: Array  # of the perturbations, for each leaf
    length: Array  # negative for a step that reverts the previous one


class PairScores(NamedTuple):
    """One generation. Lower is better, and a failure is inf."""

    seeds: Array
    positive: Array  # of each pair's mean + perturbation
    negative: Array
    centre: Array  # of the mean, on the data of the first one or two pairs

    def has_finite_score(self) -> Array:
        return jnp.isfinite(jnp.concatenate([self.positive, self.negative, self.centre])).any()


class RuleUpdate(NamedTuple):
    adaptation: Any
    slopes: Array
    length: Array
    learning_rate: Array  # for the reports


class StepRule(Protocol):
    """Hashable. Its adaptation is a pytree with a field `sigma`, in units of each leaf's scale."""

    name: ClassVar[str]  # of the public preset

    def init_adaptation(self, step: Step, gene_count: int) -> Any:
        """`step` gives the shapes and the dtype."""
        ...

    def choose_seeds(self, key: Array, adaptation: Any, previous: Array, fresh: Array) -> Array:
        return fresh

    def compute_deviations(self, adaptation: Any, scale: Array) -> Array:
        return adaptation.sigma * scale

    def update_adaptation(
        self, adaptation: Any, scores: PairScores, previous: Step, context: StrategyContext
    ) -> RuleUpdate: ...
