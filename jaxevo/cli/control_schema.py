"""The keys of a control problem in a config."""

from typing import Literal, Self

from pydantic import model_validator

from jaxevo.cli.fields import Count, Episodes, Layers, Reference
from jaxevo.cli.problem_schema import ProblemTable

type Setting = bool | int | float | str | list[bool | int | float | str] | dict[str, Setting]


class ControlTable(ProblemTable):
    hidden: Layers = [16]
    episodes: Episodes = 4
    validation_episodes: Episodes = 64
    episode_length: Count | None = None
    normalize: bool | None = None
    model: Literal["mlp", "gru"] | None = None
    stochastic: bool | None = None
    animation: bool | None = None
    policy: Reference | None = None
    params: Reference | None = None
    carry: Reference | None = None

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        if self.policy is not None and self.hidden != type(self).model_fields["hidden"].default:
            raise ValueError("has its own policy, so hidden, which sizes the MLP, does nothing")
        return self


class SwingUpTable(ControlTable):
    kind: Literal["swing-up"]


class _EnvironmentTable(ControlTable):
    environment: str
    environment_params: dict[str, Setting] | None = None


class GymnaxTable(_EnvironmentTable):
    kind: Literal["gymnax"]


class _PhysicsTable(_EnvironmentTable):
    hidden: Layers = [32, 32]
    episodes: Episodes = 1
    validation_episodes: Episodes = 16


class BraxTable(_PhysicsTable):
    kind: Literal["brax"]
    backend: Literal["generalized", "positional", "spring", "mjx"] | None = None


class PlaygroundTable(_PhysicsTable):
    kind: Literal["playground"]


ControlTables = SwingUpTable | GymnaxTable | BraxTable | PlaygroundTable
