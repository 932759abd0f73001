"""The keys of the built-in problems whose answer is a set, for `jaxevo run` and `jaxevo bench`."""

from typing import Annotated, Literal

from pydantic import Field

from jaxevo.cli.fields import Count, File, Table
from jaxevo.cli.problem_schema import ProblemTable

type _Dimension = Annotated[Count, Field(le=2**20)]


class _ZdtKeys(Table):
    kind: Literal["zdt"]
    dimension: _Dimension | None = None


class _DtlzKeys(Table):
    kind: Literal["dtlz"]
    objective_count: Count = 3
    dimension: _Dimension | None = None


class _BiobjectiveKeys(Table):
    kind: Literal["bbob-biobj"]
    dimension: _Dimension = 10


class _NichingKeys(Table):
    kind: Literal["cec2013-niching"]
    data_directory: File | None = None
    float64: bool = True  # float32 cannot resolve the finest accuracy levels.


class SuiteFunctionTable(ProblemTable):
    """One function of a suite."""

    function: Count


class ZdtTable(_ZdtKeys, SuiteFunctionTable):
    pass


class DtlzTable(_DtlzKeys, SuiteFunctionTable):
    pass


class BiobjectiveTable(_BiobjectiveKeys, SuiteFunctionTable):
    instance: int = 1


class NichingTable(_NichingKeys, SuiteFunctionTable):
    instance: int = 0


class SuiteTable(Table):
    """Several functions of a suite."""

    functions: list[Count]


class ZdtSuiteTable(_ZdtKeys, SuiteTable):
    functions: list[Count] = [1, 2, 3, 4, 6]
    indicator: Literal["hypervolume", "IGD+"] | None = None


class DtlzSuiteTable(_DtlzKeys, SuiteTable):
    functions: list[Count] = list(range(1, 8))
    indicator: Literal["hypervolume", "IGD+"] | None = None


class BiobjectiveSuiteTable(_BiobjectiveKeys, SuiteTable):
    functions: list[Count] = list(range(1, 56))
    instances: list[int] = [1, 2, 3]


class NichingSuiteTable(_NichingKeys, SuiteTable):
    functions: list[Count] = list(range(1, 11))  # those that need no data
    instances: list[int] = [0]


SuiteFunctionTables = ZdtTable | DtlzTable | BiobjectiveTable | NichingTable
SuiteTables = ZdtSuiteTable | DtlzSuiteTable | BiobjectiveSuiteTable | NichingSuiteTable
