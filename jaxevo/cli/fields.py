"""The types of the values in a config. Ranges that the library checks are left to it."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
)

from jaxevo.cli import user_code

VERSION = 1


class CommandLineText(str):
    """Text from the command line. As a path, it is relative to the working directory."""


def _resolve_path(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    if any(escape in value for escape in "\b\f\n\r\t"):
        raise ValueError(f"contains an escape, in {value!r}: put a Windows path in single quotes")
    directory = Path() if isinstance(value, CommandLineText) or not info.context else info.context
    path = directory / os.path.expanduser(value)
    return str(path.parent.resolve() / path.name)


def resolve_reference(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    file, name = user_code.split_reference(value)
    return f"{_resolve_path(type(value)(file), info)}:{name}"


def _to_integer(value: Any) -> Any:
    """TOML reads 1e6 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _check_layers(value: Any) -> Any:
    if not isinstance(value, list):
        raise ValueError(f"must be a list of sizes, such as [64] or [64, 64], but it is {value!r}")
    return value


type File = Annotated[str, BeforeValidator(_resolve_path)]
type Reference = Annotated[str, BeforeValidator(resolve_reference)]
type Count = Annotated[int, BeforeValidator(_to_integer), Field(ge=1)]
type Layers = Annotated[list[Count], BeforeValidator(_check_layers)]
type Episodes = Annotated[Count, Field(le=10_000)]
type Finite = Annotated[float, Field(allow_inf_nan=False)]
type Numbers = float | list[float]
type Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    def get_values(self, *excluded: str) -> dict[str, Any]:
        """The keys that have a value."""
        return self.model_dump(exclude_none=True, exclude=set(excluded))
