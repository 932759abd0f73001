"""The keys of a config for `jaxevo run`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from jaxevo.cli.control_schema import ControlTables
from jaxevo.cli.fields import (
    VERSION,
    Count,
    Finite,
    Numbers,
    Reference,
    Seed,
    Table,
    resolve_reference,
)
from jaxevo.cli.problem_schema import ClassificationTable, FunctionTable, InfluenceTable
from jaxevo.cli.suite_schema import SuiteFunctionTables

# Each preset, with the keys of [optimizer] that not all of them take.
PRESETS = {
    "adaptive": ("p_crossover", "distance", "surrogate"),
    "published": ("p_crossover", "distance", "p_mutation", "reset"),
    "genetic": ("crossover", "mutation", "selection"),
    "mirrored": (),
    "episodic": (),
    "pareto": ("archive_size",),
    "niching": ("tolerance", "capacity"),
}
_SUITE_PRESETS = {
    "zdt": "pareto",
    "dtlz": "pareto",
    "bbob-biobj": "pareto",
    "cec2013-niching": "niching",
}
_GENE_KEYS = ("lower", "upper", "dtype", "rank")  # They need a stored population.


def _resolve_optimizer(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and ".py" in value:
        return resolve_reference(value, info)
    if str(value) not in PRESETS:
        raise ValueError(f"must be {', '.join(PRESETS)} or path.py:name, but it is {value!r}")
    return value


class MeshTable(Table):
    members: Count | None = None
    genes: Count | None = None


class OptimizerTable(Table):
    name: Annotated[str, BeforeValidator(_resolve_optimizer)] = "adaptive"
    population_size: Count | None = None
    p_crossover: float | None = None
    p_mutation: float | None = None
    reset: Literal["normal", "uniform"] | None = None
    distance: Literal["pairwise", "nearest", "best"] | None = None
    surrogate: bool | None = None
    crossover: Reference | None = None
    mutation: Reference | None = None
    selection: Reference | None = None
    archive_size: Count | None = None
    tolerance: Annotated[Finite, Field(ge=0)] | None = None
    capacity: Count | None = None
    lower: Numbers | None = None
    upper: Numbers | None = None
    scale: Numbers | None = None
    rescore: bool | None = None
    budget: Annotated[float, Field(ge=1)] | None = None
    chunk_size: Count | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
    rank: Count | None = None
    mesh: MeshTable | None = None

    @model_validator(mode="after")
    def _check_preset(self) -> Self:
        for key in self.get_values():
            presets = [name for name, keys in PRESETS.items() if key in keys]
            if presets and self.name in PRESETS and self.name not in presets:
                raise ValueError(f'has {key}, which needs name = "{presets[0]}"')
            if key in _GENE_KEYS and self.name in ("mirrored", "episodic"):
                raise ValueError(f'has {key}, which name = "{self.name}" does not take')
            if key == "rank" and self.name == "niching":
                raise ValueError('has rank, which name = "niching" does not take')
        if self.name == "genetic" and self.population_size is None:
            raise ValueError('needs a population_size with name = "genetic"')
        return self


class RunTable(Table):
    generations: Count | None = None
    evaluations: Count | None = None
    target: Finite | None = None
    patience: Count | None = None
    seconds: Annotated[Finite, Field(gt=0)] | None = None
    fitness_tolerance: Annotated[Finite, Field(ge=0)] | None = None
    parameter_tolerance: Annotated[Finite, Field(ge=0)] | None = None
    every: Count | None = None
    checkpoints: bool = True
    checkpoint_every: Count | None = None

    @model_validator(mode="after")
    def _check_stop_criteria(self) -> Self:
        if not self.get_values("every", "checkpoints", "checkpoint_every"):
            raise ValueError(
                "needs a limit: generations, evaluations, seconds, target, patience or a tolerance"
            )
        return self


_RunProblem = (
    ControlTables | SuiteFunctionTables | ClassificationTable | InfluenceTable | FunctionTable
)


class RunConfig(Table):
    version: int = VERSION
    seed: Seed = 0
    problem: Annotated[_RunProblem, Field(discriminator="kind")]
    optimizer: OptimizerTable = Field(default_factory=OptimizerTable)
    run: RunTable = Field(default_factory=lambda: RunTable(evaluations=50_000))

    @model_validator(mode="before")
    @classmethod
    def _default_optimizer(cls, tables: Any) -> Any:
        """A problem whose answer is a set gets the optimizer that finds one."""
        problem, optimizer = tables.get("problem"), tables.get("optimizer", {})
        if not (isinstance(problem, dict) and isinstance(optimizer, dict)):
            return tables
        name = "pareto" if "directions" in problem else _SUITE_PRESETS.get(str(problem.get("kind")))
        return tables if name is None else tables | {"optimizer": {"name": name} | optimizer}
