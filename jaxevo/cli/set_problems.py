"""Problems whose answer is a set: the built-in suites, and the indicators of a user's function."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxevo import problems
from jaxevo.benchmarking.set_measures import (
    Hypervolume,
    IgdPlus,
    Indicator,
    check_indicator,
    create_indicators,
)
from jaxevo.cli import user_code
from jaxevo.cli.problem_schema import UserProblemTable
from jaxevo.optimizers.pareto import Direction

_FACTORIES: dict[str, Callable[..., Any]] = {
    "zdt": problems.zdt,
    "dtlz": problems.dtlz,
    "bbob-biobj": problems.bbob_biobj,
    "cec2013-niching": problems.cec2013_niching,
}


@dataclasses.dataclass(frozen=True)
class SetDescription:
    """What a problem states about its set of solutions, for the summary and the plot."""

    directions: Sequence[Direction] | None = None
    objective_names: Sequence[str] | None = None
    indicators: dict[str, Indicator] = dataclasses.field(default_factory=dict)

    @property
    def front(self) -> np.ndarray | None:
        fronts = (x.front for x in self.indicators.values() if isinstance(x, IgdPlus))
        return next(map(np.asarray, fronts), None)


def build_suite_function(kind: str, float64: bool = False, **arguments: Any) -> Any:
    """From the keys of one function of a suite."""
    if float64:
        jax.config.update("jax_enable_x64", True)
    return _FACTORIES[kind](**arguments)


def describe_suite_function(problem: Any) -> SetDescription:
    return SetDescription(getattr(problem, "directions", None), None, create_indicators(problem))


def describe_user_problem(table: UserProblemTable) -> SetDescription:
    indicators: list[Indicator] = []
    if table.reference_point is not None:
        indicators.append(Hypervolume(table.reference_point))
    if table.front is not None:
        indicators.append(IgdPlus(user_code.load_value(table.front)))
    for indicator in indicators:
        check_indicator(indicator, table.directions)
    return SetDescription(table.directions, table.objective_names, {x.name: x for x in indicators})
