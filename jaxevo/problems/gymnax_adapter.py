"""Control problems from the environments of gymnax."""

import dataclasses
import importlib.util
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from PIL import Image

from jaxevo.problems.actions import ActionSpace, Box, Discrete
from jaxevo.problems.animation import Renderer
from jaxevo.problems.control import (
    Control,
    ControlOptions,
    check_episode_length,
    create_control,
    use_default_promotion,
)
from jaxevo.problems.policies import Policy
from jaxevo.problems.rollout import Environment, run_episode

_DRAWN_GAMES = ("Catch-bsuite", "Pong-misc", "PointRobot-misc", "MetaMaze-misc", "FourRooms-misc")
_PROBE_EPISODES = 16
_MAX_PROBE_STEPS = 100_000  # They are stored.


def gymnax_control(
    environment: Any,
    *,
    environment_params: Any = None,
    episode_length: int | None = None,
    normalize: bool = False,
    **options: Unpack[ControlOptions],
) -> Control:
    """The problem of finding a policy for a gymnax environment. It needs the extra `rl`.

    The policy sees observations scaled to [-1, 1] by their bounds. An entry with infinite or
    huge bounds is standardised instead, by its mean and deviation under random actions.

    Args:
        environment: A name that `gymnax.make` knows, or an environment.
        environment_params: The environment's parameters, or a dict of changes to its defaults.
            With a name as `environment`, the dict may have its constructor's arguments too.
        episode_length: The number of steps at which an episode is truncated, by default the
            parameters' `max_steps_in_episode`.
        normalize: Whether running statistics in `params` replace the fixed scaling.
        **options: See `ControlOptions`. The defaults are `hidden=(16,)`, `episodes=4` and
            `validation_episodes=64`.
    """
    with use_default_promotion():
        environment, settings = _create_environment(environment, environment_params)
        if episode_length is not None:
            settings = settings.replace(max_steps_in_episode=check_episode_length(episode_length))
        actions = _convert_actions(environment.action_space(settings))
        observations = environment.observation_space(settings)

    task = _adapt_environment(environment, settings)
    example, _ = jax.eval_shape(lambda key: task.reset(key, jnp.float32), jax.random.key(0))
    if not isinstance(example, jax.ShapeDtypeStruct):
        raise ValueError("the environment's observation must be one array; flatten it in a wrapper")
    template = Policy(
        actions=actions,
        input_shape=example.shape,
        scaling=None if normalize else _measure_scaling(task, observations, actions, example.shape),
        is_normalized=normalize,
    )
    create_renderer = partial(_create_renderer, environment, settings)
    return create_control(Control, task, template, create_renderer, **options)


def _import_gymnax() -> Any:
    try:
        return import_module("gymnax")
    except ImportError as error:
        raise ImportError(
            f"gymnax cannot be imported ({error}). It comes with the extra `rl`, which downgrades "
            "jax to 0.11.2, so use a separate environment. gymnax 1.1 declares Python < 3.15, "
            "which pip enforces and uv does not: in a checkout, `uv run --no-dev --extra rl`."
        ) from error


def _create_environment(source: Any, settings: Any) -> tuple[Any, Any]:
    """The environment and its parameters."""
    gymnax = _import_gymnax()
    name = source if isinstance(source, str) else None
    if name is not None and name not in gymnax.registered_envs:
        names = ", ".join(sorted(gymnax.registered_envs))
        raise ValueError(f"environment {name!r} is not one of gymnax's: {names}")
    environment = cast("Any", source if name is None else gymnax.make(name)[0])
    if not isinstance(settings, Mapping):
        return environment, environment.default_params if settings is None else settings

    fields = {field.name for field in dataclasses.fields(environment.default_params)}
    constructor = set(inspect.signature(type(environment)).parameters) if name else set()
    if unknown := settings.keys() - fields - constructor:
        known = ", ".join(sorted(fields | constructor))
        raise ValueError(f"the key of environment_params {min(unknown)!r} is not one of: {known}")
    if arguments := {key: settings[key] for key in settings.keys() & constructor}:
        environment, _ = gymnax.make(name, **arguments)
    changes = {key: _convert_setting(settings[key]) for key in settings.keys() & fields}
    return environment, environment.default_params.replace(**changes)


def _convert_setting(value: Any) -> Any:
    return jnp.asarray(value) if isinstance(value, list) else value


def _convert_actions(space: Any) -> ActionSpace:
    if not (hasattr(space, "n") or hasattr(space, "low")):
        raise ValueError(f"the environment's actions must be a Discrete or a Box, got {space!r}")
    dtype = jax.dtypes.canonicalize_dtype(space.dtype).name
    if hasattr(space, "n"):
        return Discrete(int(space.n), dtype)
    return Box.create(space.low, space.high, space.shape, dtype)


def _adapt_environment(environment: Any, settings: Any) -> Environment:
    @jax.jit
    def step_without_reset(key: jax.Array, state: Any, action: jax.Array, settings: Any) -> Any:
        """gymnax's `step`, less the next episode's start, which it computes at every step."""
        *outputs, info = environment.step_env(jax.random.split(key)[0], state, action, settings)
        return *outputs, environment.is_truncated(outputs[1], settings), info

    base = import_module("gymnax.environments.environment").Environment
    has_standard_step = getattr(type(environment), "step", None) is base.step
    step_environment = step_without_reset if has_standard_step else environment.step

    @use_default_promotion()
    def reset(key: jax.Array, dtype: DTypeLike) -> tuple[Any, Any]:
        del dtype
        return environment.reset(key, settings)

    @use_default_promotion()
    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any]:
        observation, state, reward, *end_flags, _ = step_environment(key, state, action, settings)
        return observation, state, jnp.reshape(reward, ()), jnp.logical_or(*end_flags).reshape(())

    return Environment(reset, step, check_episode_length(int(settings.max_steps_in_episode)))


def _measure_scaling(
    task: Environment, space: Any, actions: ActionSpace, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The midpoint and the width of each entry of an observation."""
    low, high = (0, space.n - 1) if hasattr(space, "n") else (space.low, space.high)
    midpoint, width, is_bounded = Box.create(low, high, shape, None).measure_ranges()
    if not is_bounded.all():
        samples = _sample_observations(task, actions)
        deviation = samples.std(axis=0)
        midpoint = np.where(is_bounded, midpoint, samples.mean(axis=0))
        width = np.where(is_bounded | (np.ptp(samples, axis=0) == 0), width, deviation)
    return midpoint, width


def _sample_observations(task: Environment, actions: ActionSpace) -> np.ndarray:
    """Observations under random actions, from a fixed seed."""
    task = task._replace(steps=min(task.steps, _MAX_PROBE_STEPS))

    def act(observation: Any, carry: None, key: jax.Array) -> tuple[jax.Array, None]:
        del observation
        outputs = jax.random.normal(key, (actions.count_outputs(False),), jnp.float32)
        return actions.convert_output(actions.squash_outputs(outputs)), carry

    def run_probe(key: jax.Array) -> Any:
        return run_episode(task, act, None, key, record=lambda observation, _: observation)

    episodes = jax.jit(jax.vmap(run_probe))(jax.random.split(jax.random.key(0), _PROBE_EPISODES))
    is_valid = np.arange(task.steps) < np.asarray(episodes.length)[:, None]
    return np.asarray(episodes.trajectory, np.float64)[is_valid]


def _create_renderer(environment: Any, settings: Any) -> Renderer:
    """gymnax draws its classic control tasks with pygame, and its games with matplotlib."""
    visualize, name = import_module("gymnax.visualize"), environment.name
    is_classic = name in visualize.vis_gym.SUPPORTED_GYM_ENVS
    if not (is_classic or name in _DRAWN_GAMES or name.endswith("-MinAtar")):
        raise ValueError(f"gymnax cannot draw {name}, so it can have no animation")
    if is_classic and importlib.util.find_spec("pygame") is None:
        raise ImportError(f"an animation of {name} needs pygame: install gymnax[visualize]")

    def draw_classic(states: Sequence[Any], width: int) -> Iterator[Image.Image]:
        del width
        for state in states:
            with _use_headless_pygame():
                pixels = visualize.vis_gym.render_gym_frame(name, state, settings)
            yield Image.fromarray(pixels)

    def draw_game(states: Sequence[Any], width: int) -> Iterator[Image.Image]:
        visualizer = visualize.Visualizer(environment, settings, jax.device_put(states))
        import_module("matplotlib.pyplot").close(visualizer.fig)  # No window is opened for it.
        canvas = import_module("matplotlib.backends.backend_agg").FigureCanvasAgg(visualizer.fig)
        visualizer.fig.set_dpi(width / visualizer.fig.get_figwidth())
        with use_default_promotion():
            visualizer.init()
        for index in range(len(states)):
            with use_default_promotion():
                visualizer.update(index)
            canvas.draw()
            yield Image.fromarray(np.array(canvas.buffer_rgba()))

    draw_frames, step_seconds = (draw_classic, 0.05) if is_classic else (draw_game, 0.1)
    return Renderer(lambda _, state: state, draw_frames, step_seconds)


@contextmanager
def _use_headless_pygame() -> Iterator[None]:
    """Otherwise pygame looks for a display and a sound card, and prints errors at each frame."""
    names = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER", "PYGAME_HIDE_SUPPORT_PROMPT"} - os.environ.keys()
    os.environ.update(dict.fromkeys(names, "dummy"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
