"""One episode of a policy in an environment, for every simulator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

from jaxevo.common.running_statistics import RunningStatistics

type Act = Callable[[Any, Any, Array], tuple[Array, Any]]

# On a GPU each test of a loop's condition waits for the host, so it is tested once in a block.
_BLOCK_STEPS = 10


class Environment(NamedTuple):
    """The interface of a simulator that `run_episode` uses.

    Attributes:
        reset: `(key, dtype) -> (observation, state)`.
        step: `(key, state, action) -> (observation, state, reward, done)`. After `done`, its
            outputs are ignored, so it may reset itself or diverge.
        steps: The length of an episode that does not end early.
    """

    reset: Callable[[Array, DTypeLike], tuple[Any, Any]]
    step: Callable[[Array, Any, Array], tuple[Any, Any, Array, Array]]
    steps: int


class Episode(NamedTuple):
    """One episode.

    Attributes:
        total: The sum of the rewards, up to and including the step that ended the episode.
        length: The number of those steps.
        statistics: Those of the policy's inputs in those steps, if requested.
        trajectory: What was recorded before each step, if requested. It is valid up to `length`.
    """

    total: Array
    length: Array
    statistics: RunningStatistics | None
    trajectory: Any


class _LoopState(NamedTuple):
    observation: Any
    state: Any
    carry: Any
    total: Array
    length: Array
    is_running: Array
    statistics: RunningStatistics | None


def run_episode(
    environment: Environment,
    act: Act,
    carry: Any,
    key: Array,
    dtype: DTypeLike = jnp.float32,
    *,
    measure: Callable[[Any], Array] | None = None,
    record: Callable[[Any, Any], Any] | None = None,
) -> Episode:
    """Run one episode. Under `vmap`, the loop stops once all the episodes have ended.

    Args:
        environment: The simulator.
        act: `(observation, carry, key) -> (action, carry)`.
        carry: The policy's state at the start.
        key: Draws the start, the transitions and the policy's keys.
        dtype: That of the return, and of the simulator's state if it has a choice.
        measure: `observation -> array`, of which to accumulate statistics.
        record: `(observation, state) -> pytree`, to store for each step. The loop then runs all
            of `environment.steps`, as one `scan`.
    """
    reset_key, step_key = jax.random.split(key)

    def draw_keys(indices: Array) -> Array:
        """The rows `indices` of `split(step_key, (steps, 2))`, without computing the others."""
        counters = jnp.stack([2 * indices, 2 * indices + 1], axis=1)
        return jax.vmap(jax.vmap(lambda counter: jax.random.fold_in(step_key, counter)))(counters)

    def run_step(loop: _LoopState, keys: Array) -> tuple[_LoopState, Any]:
        recorded = record and record(loop.observation, loop.state)
        statistics = loop.statistics
        if measure and statistics:
            statistics = _add_sample(statistics, measure(loop.observation), loop.is_running)
        action, carry = act(loop.observation, loop.carry, keys[1])
        observation, state, reward, done = environment.step(keys[0], loop.state, action)
        total = loop.total + jnp.where(loop.is_running, reward, 0).astype(loop.total.dtype)
        length = loop.length + loop.is_running.astype(jnp.int32)
        is_running = loop.is_running & ~done & (length < environment.steps)
        loop = _LoopState(observation, state, carry, total, length, is_running, statistics)
        return loop, recorded

    def run_block(indexed: tuple[Array, _LoopState]) -> tuple[Array, _LoopState]:
        index, loop = indexed
        keys = draw_keys(index + jnp.arange(_BLOCK_STEPS, dtype=jnp.int32))
        return index + _BLOCK_STEPS, jax.lax.scan(run_step, loop, keys)[0]

    observation, state = environment.reset(reset_key, dtype)
    # A sum in half precision would stop growing after a few hundred steps.
    total = jnp.zeros((), jnp.float64 if dtype == jnp.float64 else jnp.float32)
    statistics = RunningStatistics.create(measure(observation).shape) if measure else None
    loop = _LoopState(observation, state, carry, total, jnp.int32(0), jnp.array(True), statistics)
    if record:
        loop, trajectory = jax.lax.scan(run_step, loop, draw_keys(jnp.arange(environment.steps)))
    else:
        trajectory, start = None, (jnp.int32(0), loop)
        _, loop = jax.lax.while_loop(lambda x: _any_in_batch(x[1].is_running), run_block, start)
    return Episode(loop.total.astype(dtype), loop.length, loop.statistics, trajectory)


def _add_sample(old: RunningStatistics, sample: Array, is_valid: Array) -> RunningStatistics:
    """Welford's update, where `is_valid`."""
    count = old.count + is_valid.astype(old.count.dtype)
    weight = jnp.where(is_valid, 1 / count, 0)
    difference = jnp.where(is_valid, sample.astype(old.mean.dtype) - old.mean, 0)
    variance = (1 - weight) * (old.variance + weight * difference**2)
    return RunningStatistics(count, old.mean + weight * difference, variance)


@custom_vmap
def _any_in_batch(flags: Array) -> Array:
    """`any`, also along the axes of every enclosing `vmap`.

    With a batched condition, `while_loop` would select between two copies of its whole carry.
    """
    return flags.any()


@_any_in_batch.def_vmap
def _reduce_batch(axis_size: int, in_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    del axis_size, in_batched
    return _any_in_batch(flags), False
