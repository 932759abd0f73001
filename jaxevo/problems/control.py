"""The problem of maximising the return of a policy in an environment."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, TypedDict, Unpack

import jax
from jax import Array

from jaxevo.common import pytrees
from jaxevo.common.running_statistics import Observed
from jaxevo.common.validation import check_integer, check_number, parse_key
from jaxevo.problems.animation import Renderer, write_gif
from jaxevo.problems.policies import Model, Policy, get_float_dtype, init_policy
from jaxevo.problems.rollout import Environment, Episode, run_episode

TEST_SEED = 0x5EED_0002
MAX_EPISODE_LENGTH = 10**9  # Twice the index of a step must fit in an int32.

_VALIDATION_SEED = 0x5EED_0001


class ControlOptions(TypedDict, total=False):
    """The keyword arguments of every control problem.

    Attributes:
        model: The built-in policy: `"mlp"`, or the recurrent `"gru"`.
        hidden: The sizes of its hidden layers. With `()`, an MLP is linear.
        stochastic: Whether it samples its actions.
        seed: The random seed of its initial weights.
        policy: Your own `(params, scaled_observation) -> action`. A discrete action is an integer,
            or one score for each choice. A continuous one is clipped to its bounds. A parameter
            named `key` gets a new random key at each step.
        params: The starting weights of your own policy.
        carry: Its state at the start of an episode. It is then
            `(params, scaled_observation, carry) -> (action, carry)`.
        episodes: The number of episodes per evaluation.
        validation_episodes: The number of held-out episodes that `validate` runs.
    """

    model: Model
    hidden: Sequence[int]
    stochastic: bool
    seed: int
    policy: Callable[..., Any] | None
    params: Any
    carry: Any
    episodes: int
    validation_episodes: int


@dataclass(frozen=True, eq=False)
class Control:
    """Find the weights of a policy with the highest mean return.

    Attributes:
        params: Weights to start from.
        policy: `(params, observation) -> action`, in the environment's own units.
        environment: The task.
        episodes: The number of episodes per evaluation.
        validation_episodes: The number of held-out episodes that `validate` runs.
        create_renderer: Returns how to draw the environment, or raises an error that says why not.
    """

    params: Any
    policy: Policy
    environment: Environment
    episodes: int
    validation_episodes: int
    create_renderer: Callable[[], Renderer]

    maximize: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_integer("episodes", self.episodes)
        check_integer("validation_episodes", self.validation_episodes)

    def objective(self, params: Any, key: Array) -> Array | Observed:
        """The mean return, to maximise, of the episodes that `key` draws.

        If the policy normalizes, it is `Observed`, with the statistics of those episodes.
        """
        total, _, statistics, _ = self.play(params, key, self.episodes)
        return total.mean() if statistics is None else Observed(total.mean(), statistics.reduce())

    def validate(self, params: Any) -> Array:
        """The mean return of a fixed set of held-out episodes."""
        key = jax.random.key(_VALIDATION_SEED)
        return self.play(params, key, self.validation_episodes).total.mean()

    def test(self, params: Any, episodes: int = 256) -> Array:
        """The mean return of episodes that neither the search nor `validate` has seen."""
        return self.play(params, jax.random.key(TEST_SEED), episodes).total.mean()

    def play(
        self,
        params: Any,
        key: Array,
        episodes: int,
        record: Callable[[Any, Any], Any] | None = None,
    ) -> Episode:
        """Run episodes, stacked along the first axis. `record(observation, state)` is stored."""
        keys = jax.random.split(key, check_integer("episodes", episodes))
        return _run_episodes(self.environment, self.policy, params, keys, record)

    def save_animation(
        self,
        path: str | os.PathLike[str],
        params: Any,
        *,
        key: Array | int = TEST_SEED,
        seconds: float = 10,
        width: int = 480,
    ) -> None:
        """Write one episode as a GIF, in real time. It needs no display or OpenGL.

        Args:
            path: The file to write, which ends in `.gif`.
            params: The policy's weights.
            key: A random key or seed that draws the episode.
            seconds: The longest duration, up to 120. A longer episode is cut.
            width: That of a frame, from 32 to 1,280 pixels.
        """
        path, renderer = Path(path).expanduser(), self.create_renderer()
        if path.suffix.lower() != ".gif":
            raise ValueError(f"path must end in .gif, but it is {path}")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: there is no directory {path.parent}.")
        check_integer("width", width, 32, 1280)
        check_number("seconds", seconds, 0.01, 120)
        steps = min(self.environment.steps, math.ceil(seconds / renderer.step_seconds))
        environment, keys = self.environment._replace(steps=steps), parse_key(key)[None]
        episodes = _run_episodes(environment, self.policy, params, keys, renderer.capture_pose)
        trajectory = jax.tree.map(lambda leaf: leaf[0], episodes.trajectory)
        # The pose after the last step shows how the episode ended.
        write_gif(path, renderer, trajectory, min(int(episodes.length[0]) + 1, steps), width)


def create_control[T: Control](
    problem_type: type[T],
    environment: Environment,
    template: Policy,
    create_renderer: Callable[[], Renderer],
    output_scale: float = 1,
    /,
    **options: Unpack[ControlOptions],
) -> T:
    """A problem whose policy is `template` with the network that `options` select."""
    if unknown := options.keys() - ControlOptions.__annotations__.keys():
        known = ", ".join(ControlOptions.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {known}")
    settings: dict[str, Any] = {"episodes": 4, "validation_episodes": 64, **options}
    counts = settings.pop("episodes"), settings.pop("validation_episodes")
    policy, params = init_policy(template, output_scale, **settings)

    def act_once(key: Array) -> Any:
        observation, _ = environment.reset(key, get_float_dtype(params))
        return policy.act(params, observation, policy.initial_carry, key)

    if callable(policy.network):
        jax.eval_shape(act_once, jax.random.key(0))  # Reports an incompatible one before any run.
    return problem_type(params, policy, environment, *counts, create_renderer)


def check_episode_length(episode_length: Any) -> int:
    return check_integer("episode_length", episode_length, maximum=MAX_EPISODE_LENGTH)


@contextmanager
def use_default_promotion() -> Iterator[None]:
    """Simulators mix dtypes and ranks, so their code runs with JAX's default rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytrees.filter_jit
def _run_episodes(
    environment: Environment, policy: Policy, params: Any, keys: Array, record: Any
) -> Episode:
    run = partial(
        run_episode,
        environment,
        partial(policy.act, params),
        policy.initial_carry,
        dtype=get_float_dtype(params),
        measure=policy.preprocess if policy.is_normalized else None,
        record=record,
    )
    return jax.vmap(run)(keys)
