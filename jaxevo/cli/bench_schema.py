"""The keys of a config for `jaxevo bench`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator, model_validator

from jaxevo.cli.control_schema import ControlTables
from jaxevo.cli.fields import VERSION, Count, Finite, Numbers, Reference, Seed, Table
from jaxevo.cli.problem_schema import InfluenceTable, UserProblemTable
from jaxevo.cli.schema import OptimizerTable
from jaxevo.cli.suite_schema import SuiteTables


class BenchFunctionTable(UserProblemTable):
    lower: Numbers | None = None
    upper: Numbers | None = None
    optimum: Finite | None = None
    evaluations: Count | None = None
    optimum_count: Count | None = None
    radius: Annotated[Finite, Field(gt=0)] | None = None
    indicator: Reference | None = None

    @model_validator(mode="after")
    def _check_indicator(self) -> Self:
        choices = "reference_point", "front", "optimum_count", "indicator"
        keys = [key for key in choices if getattr(self, key) is not None]
        if len(keys) > 1:
            raise ValueError(f"has {' and '.join(keys)}, but a problem has one indicator")
        if self.directions is not None and not keys:
            raise ValueError("has directions, so it needs reference_point, front or indicator")
        if self.optimum_count is not None and self.optimum is None:
            raise ValueError("has optimum_count, which needs optimum, the fitness of those optima")
        if self.optimum is not None and (self.front or self.indicator):
            raise ValueError(f"has optimum, but with {keys[0]} the indicator has its own")
        if self.radius is not None and self.optimum_count is None:
            raise ValueError("has radius, which needs optimum_count")
        if self.objective_names is not None:
            raise ValueError("has objective_names, which only `jaxevo run` writes")
        return self


class BbobTable(Table):
    kind: Literal["bbob"]
    dimension: int = 10
    instances: list[int] = [1, 2, 3]
    functions: list[int] = list(range(1, 25))


_BenchProblem = BbobTable | SuiteTables | ControlTables | InfluenceTable | BenchFunctionTable


class EvosaxTable(Table):
    kind: Literal["evosax"]
    algorithm: str
    population_size: Count | None = None
    options: dict[str, Any] | None = None
    params: dict[str, Any] | None = None


class PycmaTable(Table):
    kind: Literal["pycma"]
    sigma: Finite | None = None
    population_size: Count | None = None
    population_growth: Finite | None = None
    options: dict[str, Any] | None = None


def _get_optimizer_kind(table: Any) -> str:
    """pydantic passes a dict when it validates, and the table itself when it serializes."""
    fields = vars(table) if isinstance(table, Table) else table
    return str(fields.get("kind", "jaxevo")) if isinstance(fields, dict) else "jaxevo"


BenchOptimizerTable = OptimizerTable | EvosaxTable | PycmaTable
_BenchOptimizer = Annotated[
    Annotated[OptimizerTable, Tag("jaxevo")]
    | Annotated[EvosaxTable, Tag("evosax")]
    | Annotated[PycmaTable, Tag("pycma")],
    Discriminator(_get_optimizer_kind),
]


class BenchConfig(Table):
    version: int = VERSION
    seeds: Count | list[Seed] = 5
    evaluations: Count | None = None
    targets: list[Finite] | None = None
    optimizers: dict[str, _BenchOptimizer]
    problems: dict[str, Annotated[_BenchProblem, Field(discriminator="kind")]]

    @field_validator("problems")
    @classmethod
    def _refuse_animation(cls, tables: dict[str, Any]) -> dict[str, Any]:
        if any(getattr(table, "animation", None) for table in tables.values()):
            raise ValueError("has animation, which only `jaxevo run` writes")
        return tables

    @field_validator("optimizers", mode="before")
    @classmethod
    def _default_names(cls, tables: Any) -> Any:
        """[optimizers.published] needs no name, and a mistyped label is not the default."""
        if not isinstance(tables, dict):
            return tables
        return {
            label: _fill_defaults(label, table) if isinstance(table, dict) else table
            for label, table in tables.items()
        }


def _fill_defaults(label: str, table: dict[str, Any]) -> dict[str, Any]:
    match _get_optimizer_kind(table):
        case "jaxevo":
            return {"name": label} | {key: table[key] for key in table if key != "kind"}
        case "evosax":
            return {"algorithm": label} | table
    return table
