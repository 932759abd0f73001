"""The keys of a problem in a config, other than a control problem."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from jaxevo.cli.fields import Count, File, Finite, Layers, Reference, Seed, Table

type Directions = Annotated[list[Literal["min", "max"]], Field(min_length=2, max_length=10)]


class ProblemTable(Table):
    kind: Any  # Each problem has its own. Named here, it comes first in a written config.
    weights: File | None = None


class ArrayNames(Table):
    x: str
    y: str
    x_validation: str | None = None
    y_validation: str | None = None
    x_test: str | None = None
    y_test: str | None = None


class ClassificationTable(ProblemTable):
    kind: Literal["classification"]
    data: File
    model: Literal["mlp", "cnn"] = "mlp"
    hidden: Layers | None = None
    batch_size: Count = 256
    held_out: float = 0.1
    split_seed: Seed = 0
    max_bytes: Count | None = None
    channel_axis: int | None = None
    arrays: ArrayNames | None = None


class InfluenceTable(ProblemTable):
    kind: Literal["influence"]
    hypergraph: File
    k: int
    edge_fraction: float = 0.5
    node_fraction: float = 0.5
    hidden: Annotated[Count, Field(le=64)] = 3
    header: bool | None = None
    separator: str | None = None
    skip_columns: list[int] | None = None
    edge_column: int | None = None


class UserProblemTable(ProblemTable):
    kind: Literal["function"]
    objective: Reference
    params: Reference | list[Finite] | None = None
    dimension: Annotated[Count, Field(le=2**28)] | None = None
    maximize: bool = False
    args: Reference | None = None
    validation: Reference | None = None
    float64: bool = False
    constraints: Reference | None = None
    directions: Directions | None = None
    objective_names: list[str] | None = None
    reference_point: list[Finite] | None = None
    front: Reference | None = None

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.params is None) == (self.dimension is None):
            raise ValueError("needs one of params and dimension, to define the start")
        return self

    @model_validator(mode="after")
    def _check_directions(self) -> Self:
        if self.directions is not None and self.maximize:
            raise ValueError('has both maximize and directions: write "max" in directions')
        for key in ("objective_names", "reference_point", "front"):
            if (value := getattr(self, key)) is None:
                continue
            if self.directions is None:
                raise ValueError(f'has {key}, which needs directions, such as ["min", "max"]')
            if isinstance(value, list) and len(value) != (count := len(self.directions)):
                raise ValueError(f"has {count} directions, so {key} needs {count} entries")
        return self


class FunctionTable(UserProblemTable):
    batches: Reference | None = None
    has_aux: bool = False
    batched: bool = False
    traced: bool = True
    threads: Annotated[Count, Field(le=1024)] = 1
    workers: Annotated[Count, Field(le=1024)] | None = None
    timeout: Annotated[Finite, Field(gt=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _default_traced(cls, table: Any) -> Any:
        has_workers = isinstance(table, dict) and table.keys() & {"workers", "timeout"}
        return {"traced": False} | table if has_workers else table

    @model_validator(mode="after")
    def _check_concurrency(self) -> Self:
        keys = [key for key in ("workers", "timeout") if getattr(self, key) is not None]
        if self.threads > 1 and keys:
            raise ValueError(f"has both threads and {keys[0]}, which uses processes: remove one")
        if self.traced and (keys or self.threads > 1):
            raise ValueError(f"has {(keys or ['threads'])[0]}, which needs traced = false")
        return self
