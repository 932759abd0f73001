"""The protocol for optimizers that run in Python, and its implementation for pycma."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxevo.common import validation


class RunSetup(NamedTuple):
    """What a host optimizer is started with. The arrays are float64 vectors of length D."""

    start: np.ndarray
    lower: np.ndarray  # -inf where there is no bound
    upper: np.ndarray
    seed: int  # from 1 to 2**31 - 1, and different for each run and restart
    evaluations: int  # that remain
    restart_count: int


class AskTell(Protocol):
    """A search that minimizes. It may have two more methods.

    `stop()` returns a true value to be restarted. `recommend()` returns the point to validate
    under noise, in place of the latest generation's best.
    """

    def ask(self) -> Any:
        """One or more points: an (n, D) array or a list of vectors."""
        ...

    def tell(self, points: Any, scores: list[float], /) -> Any:
        """Receives what `ask` returned, and the score of each point. A failure is inf."""
        ...


@dataclasses.dataclass(frozen=True, eq=False)
class HostOptimizer:
    """An optimizer for `bench` that runs in Python: `create(setup)` returns an `AskTell`."""

    create: Callable[[RunSetup], AskTell]

    def __post_init__(self) -> None:
        if not callable(self.create):
            raise TypeError(f"create must be a function of a RunSetup, but it is {self.create!r}.")


def pycma(
    sigma: float | None = None,
    population_size: int | None = None,
    population_growth: float = 2,
    **options: Any,
) -> HostOptimizer:
    """IPOP-CMA-ES from the `cma` package, with its own bound handling and stopping rules.

    Args:
        sigma: The initial step size. By default it is a fifth of the range of each value that has
            two finite bounds, and otherwise 1.
        population_size: That of the first start. By default pycma's, 4 + ⌊3 ln D⌋.
        population_growth: Multiplies the population size at each restart.
        options: Further `cma.CMAOptions`, such as `CMA_active=False`.
    """
    import cma

    if sigma is not None and not 0 < sigma < np.inf:
        raise ValueError(f"sigma must be positive and finite, but it is {sigma}.")
    if population_size is not None:
        validation.check_count("population_size", population_size, 2)
    validation.check_number("population_growth", population_growth, 1)
    for name in options:
        if name not in cma.CMAOptions():
            raise ValueError(f"{name} is not one of cma.CMAOptions.")
        if name in ("seed", "randn", "popsize"):
            raise ValueError(f"{name} is set from bench's seeds and from population_size.")
    settings = cma.CMAEvolutionStrategy, sigma, population_size, population_growth, options
    return HostOptimizer(_PycmaFactory(*settings))


class _PycmaFactory(NamedTuple):
    strategy_class: Any  # a field, so that a study's fingerprint has its version
    sigma: float | None
    population_size: int | None
    population_growth: float
    options: dict[str, Any]

    def __call__(self, setup: RunSetup) -> AskTell:
        generator, ranges = np.random.default_rng(setup.seed), setup.upper - setup.lower
        size = self.population_size or 4 + int(3 * np.log(len(setup.start)))
        options: dict[str, Any] = {
            "popsize": int(size * self.population_growth**setup.restart_count),
            "seed": np.nan,  # With a number, pycma would seed NumPy's global generator.
            "randn": lambda *shape: generator.standard_normal(shape),
            "verbose": -9,
        }
        if np.isfinite(np.append(setup.lower, setup.upper)).any():
            options["bounds"] = [setup.lower, setup.upper]
        sigmas = np.where(np.isfinite(ranges), ranges / 5, 1)
        if self.sigma is None and np.ptp(sigmas):
            options["CMA_stds"] = sigmas / sigmas.max()
        sigma = self.sigma or sigmas.max()
        return _PycmaSearch(self.strategy_class(setup.start, sigma, options | self.options))


class _PycmaSearch:
    def __init__(self, strategy: Any) -> None:
        self.ask, self.tell, self.stop = strategy.ask, strategy.tell, strategy.stop
        self.recommend = lambda: strategy.result.xfavorite
