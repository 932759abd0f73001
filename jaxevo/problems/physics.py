"""Control problems from the environments of Brax and MuJoCo Playground."""

import contextlib
import inspect
import io
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxevo.common.validation import check_choice, check_integer
from jaxevo.problems.actions import Box
from jaxevo.problems.animation import Renderer
from jaxevo.problems.control import (
    Control,
    ControlOptions,
    check_episode_length,
    create_control,
    use_default_promotion,
)
from jaxevo.problems.policies import Policy
from jaxevo.problems.rollout import Environment

_BRAX_BACKENDS = ("generalized", "positional", "spring", "mjx")
_BRAX_EPISODE_LENGTH = 1000  # the default of `brax.envs.create`
# Random initial actions cost more than survival earns, so Ant would start with a negative return.
_OUTPUT_SCALE = 0
_DEFAULTS: ControlOptions = {"hidden": (32, 32), "episodes": 1, "validation_episodes": 16}


def brax_control(
    environment: Any,
    *,
    backend: str | None = None,
    environment_params: Mapping[str, Any] | None = None,
    episode_length: int | None = None,
    normalize: bool = True,
    **options: Unpack[ControlOptions],
) -> Control:
    """The problem of finding a policy for a Brax environment. It needs the extra `physics`.

    Args:
        environment: A name that `brax.envs` knows, such as `"ant"`, or an unbatched environment.
        backend: `"generalized"` (Brax's default), `"positional"`, `"spring"` or `"mjx"`.
        environment_params: Arguments of the environment's constructor.
        episode_length: The number of steps at which an episode is truncated, by default 1,000.
        normalize: Whether observations are standardized by running statistics in `params`.
        **options: See `ControlOptions`. The defaults are `hidden=(32, 32)`, `episodes=1` and
            `validation_episodes=16`.
    """
    steps = check_episode_length(_BRAX_EPISODE_LENGTH if episode_length is None else episode_length)
    arguments = dict(environment_params or {})
    if backend is not None:
        arguments["backend"] = check_choice("backend", backend, _BRAX_BACKENDS)
    if isinstance(environment, str):
        environment = _create_brax_environment(environment, arguments)
    elif arguments:
        raise ValueError("backend and environment_params need a name as environment")

    def create_renderer() -> Renderer:
        model = getattr(getattr(environment, "sys", None), "mj_model", None)
        if model is None:
            raise ValueError(f"{type(environment).__name__} has no MuJoCo model for an animation")
        return _create_renderer(model, lambda _, x: {"qpos": x.pipeline_state.q}, environment.dt)

    return _create_problem(environment, steps, 1, normalize, create_renderer, options)


def playground_control(
    environment: Any,
    *,
    environment_params: Mapping[str, Any] | None = None,
    episode_length: int | None = None,
    normalize: bool = True,
    **options: Unpack[ControlOptions],
) -> Control:
    """The problem of finding a policy for a MuJoCo Playground environment, simulated by MJX.

    It needs the extra `physics`.

    Args:
        environment: A name in Playground's registry, such as `"CheetahRun"`, or an environment.
        environment_params: Overrides of the environment's config, nested or with dotted names.
        episode_length: The number of steps at which an episode is truncated, by default the
            config's.
        normalize: Whether observations are standardized by running statistics in `params`.
        **options: See `ControlOptions`. The defaults are those of `brax_control`.
    """
    if isinstance(environment, str):
        environment = _create_playground_environment(environment, dict(environment_params or {}))
    elif environment_params:
        raise ValueError("environment_params needs a name as environment")
    _check_implementation(environment.mjx_model.impl.value)
    config = environment._config  # It has no public accessor.
    length = config.get("episode_length") if episode_length is None else episode_length
    repeat_count = check_integer("action_repeat", config.get("action_repeat", 1))
    steps = -(-check_episode_length(length) // repeat_count)

    def capture_pose(_: Any, state: Any) -> dict[str, Array]:
        return {name: getattr(state.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}

    def create_renderer() -> Renderer:
        return _create_renderer(environment.mj_model, capture_pose, environment.dt * repeat_count)

    return _create_problem(environment, steps, repeat_count, normalize, create_renderer, options)


def select_state(observation: Any) -> Array:
    """Of a dict of observations, `"state"` is the policy's. The others are for a critic."""
    if not isinstance(observation, Mapping):
        return jnp.asarray(observation)
    if "state" not in observation:
        raise ValueError(f'the observation must have an entry "state", but has {list(observation)}')
    return jnp.asarray(observation["state"])


def _import_simulator(name: str) -> Any:
    try:
        # MJX prints a line for each optional back end that it cannot import.
        with contextlib.redirect_stdout(io.StringIO()), _silence_library():
            return import_module(name)
    except ImportError as error:
        raise ImportError(
            f"{name} cannot be imported ({error}). It comes with the extra `physics`: in a "
            "checkout, `uv run --extra physics`."
        ) from error


@contextlib.contextmanager
def _silence_library() -> Iterator[None]:
    """Run a simulator's code without its deprecation notices, on which users cannot act."""
    with warnings.catch_warnings(), use_default_promotion():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="mujoco")
        warnings.filterwarnings("ignore", "Brax System, piplines and environments")
        yield


@contextlib.contextmanager
def _silence_model_compiler() -> Iterator[None]:
    """MuJoCo prints a notice for a deprecated attribute of Brax's models, and writes a log file."""
    mujoco = import_module("mujoco")
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


def _restore_clip_keywords(module: ModuleType) -> None:
    """Brax's fluid forces and two Playground tasks call `clip` with keywords that JAX removed."""

    def clip(values: Array, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Array:
        return jnp.clip(values, **{"min": a_min, "max": a_max} | bounds)

    if vars(module).get("jp") is jnp:
        vars(module)["jp"] = SimpleNamespace(**vars(jnp) | {"clip": clip})


def _check_name(label: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(f"{label} {name!r} is not one of: {', '.join(sorted(known))}")


def _create_brax_environment(name: str, arguments: dict[str, Any]) -> Any:
    envs = _import_simulator("brax.envs")
    _restore_clip_keywords(import_module("brax.fluid"))
    _check_name("environment", name, envs._envs)  # The registry has no public listing.
    # A constructor passes its other arguments on to `PipelineEnv`.
    known = {*inspect.signature(envs._envs[name]).parameters, "backend", "n_frames"} - {"kwargs"}
    for argument in arguments:
        _check_name("the key of environment_params", argument, known)
    with _silence_library(), _silence_model_compiler():
        return envs.get_environment(name, **arguments)


def _create_playground_environment(name: str, overrides: dict[str, Any]) -> Any:
    registry = _import_simulator("mujoco_playground").registry
    _check_name("environment", name, registry.ALL_ENVS)
    config = registry.get_default_config(name).lock()
    leaves = jax.tree.leaves_with_path(overrides, is_leaf=lambda x: not isinstance(x, dict))
    overrides = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
    overrides.setdefault("impl", "jax")
    _check_implementation(overrides["impl"])
    try:
        config.update_from_flattened_dict(overrides)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"environment_params does not fit {name}: {error.args[0]}") from None
    try:
        with _silence_library():
            environment = registry.load(name, config)
    except AttributeError as error:
        version = import_module("mujoco").__version__
        raise ValueError(f"Playground cannot build {name} on MuJoCo {version}: {error}") from error
    _restore_clip_keywords(import_module(type(environment).__module__))
    return environment


def _check_implementation(name: str) -> None:
    if name != "jax":
        raise ValueError(
            f'the environment\'s impl must be "jax", but it is {name!r}, which shares a fixed '
            "number of contacts among all the episodes of a batch"
        )


def _create_renderer(model: Any, capture_pose: Callable[..., Any], step_seconds: Any) -> Renderer:
    drawing = import_module("jaxevo.problems.mujoco_drawing")  # It loads scipy.spatial.
    return Renderer(capture_pose, partial(drawing.draw_frames, model), float(step_seconds))


def _create_problem(
    simulator: Any,
    steps: int,
    repeat_count: int,
    normalize: bool,
    create_renderer: Callable[[], Renderer],
    options: ControlOptions,
) -> Control:
    """Without their training wrappers, both libraries only terminate: neither truncates or resets.

    Both take actions in [-1, 1], and scale them to their actuators.
    """

    @jax.jit
    @_silence_library()
    def reset_simulator(key: Array) -> Any:
        return simulator.reset(key)

    def reset(key: Array, dtype: DTypeLike) -> tuple[Any, Any]:
        del dtype
        state = reset_simulator(key)
        return state.obs, state

    @jax.jit  # The search, the validation and the test then share one trace of the physics.
    @_silence_library()
    def step(key: Array, state: Any, action: Array) -> tuple[Any, Any, Array, Array]:
        del key  # A simulator keeps its own in `state`.

        def repeat_action(_: Array, result: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
            state, total, done = result
            state = simulator.step(state, action)
            return state, total + jnp.where(done, 0, state.reward), done | (state.done > 0)

        result = state, jnp.zeros((), float), jnp.array(False)
        state, reward, done = jax.lax.fori_loop(0, repeat_count, repeat_action, result, unroll=1)
        return state.obs, state, reward, done

    example = jax.eval_shape(lambda key: select_state(reset_simulator(key).obs), jax.random.key(0))
    template = Policy(
        actions=Box.create(-1, 1, (simulator.action_size,), jnp.result_type(float).name),
        input_shape=example.shape,
        preprocess=select_state,
        is_normalized=normalize,
    )
    environment = Environment(reset, step, steps)
    options = _DEFAULTS | options
    return create_control(Control, environment, template, create_renderer, _OUTPUT_SCALE, **options)
