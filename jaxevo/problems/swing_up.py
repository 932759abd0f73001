"""Swing up a pole that hangs from a cart, and balance it, with a bounded force on a short track."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from PIL import Image, ImageDraw

from jaxevo.problems import animation
from jaxevo.problems.actions import Box
from jaxevo.problems.control import (
    TEST_SEED,
    Control,
    ControlOptions,
    check_episode_length,
    create_control,
)
from jaxevo.problems.policies import Policy
from jaxevo.problems.rollout import Environment

# In metres, kilograms, seconds and radians. The pole is a uniform rod.
GRAVITY = 9.81
CART_MASS = 1.0
POLE_MASS = 0.1
POLE_LENGTH = 1.0
MAX_FORCE = 10.0
TRACK_END = 2.4
TIME_STEP = 0.04
STEPS = 200

UPRIGHT_ANGLE = math.radians(12)
UPRIGHT_STEPS = 50

_START_STDDEV = 0.2


class CartPole(NamedTuple):
    """The state, which the policy sees whole. The angle is zero when the pole is upright."""

    position: jax.Array
    velocity: jax.Array
    angle: jax.Array
    spin: jax.Array


class SwingUp(Control):
    """The swing-up problem, with a test of whether a policy solves it."""

    def balanced(self, params: Any, key: jax.Array | None = None, episodes: int = 256) -> jax.Array:
        """The fraction of starts from which the pole ends up balanced.

        That is within 12° of upright through the last two seconds, with the cart never off the
        track. Without a `key` the starts are fixed, and distinct from those of `validate`.
        """
        key = jax.random.key(TEST_SEED) if key is None else key
        _, length, _, is_upright = self.play(params, key, episodes, _is_upright)
        is_complete = length == self.environment.steps
        return (is_complete & is_upright[:, -UPRIGHT_STEPS:].all(axis=1)).mean()


def swing_up(
    *, episode_length: int | None = None, normalize: bool = False, **options: Unpack[ControlOptions]
) -> SwingUp:
    """The cart-pole swing-up. A step's reward lies between 0 and 1.

    Args:
        episode_length: The number of steps at which an episode is truncated, by default 200.
        normalize: Whether the policy's inputs are standardized by running statistics in `params`.
        **options: See `ControlOptions`. The defaults are `hidden=(16,)`, `episodes=4` and
            `validation_episodes=64`.
    """
    steps = check_episode_length(STEPS if episode_length is None else episode_length)
    template = Policy(
        actions=Box.create(-MAX_FORCE, MAX_FORCE, (), None),
        input_shape=(5,),
        preprocess=compute_features,
        is_normalized=normalize,
    )
    environment = Environment(_reset_state, _step_dynamics, steps)
    return create_control(SwingUp, environment, template, _create_renderer, **options)


def compute_features(state: CartPole) -> jax.Array:
    """The policy's five inputs, each of about unit size."""
    position, velocity, angle, spin = state
    inputs = [position / TRACK_END, velocity / 2, jnp.cos(angle), 2 * jnp.sin(angle), spin / 3]
    return jnp.stack(inputs)


def _is_upright(observation: CartPole, state: CartPole) -> jax.Array:
    del observation
    return jnp.cos(state.angle) > math.cos(UPRIGHT_ANGLE)


def _reset_state(key: jax.Array, dtype: DTypeLike) -> tuple[CartPole, CartPole]:
    position, velocity, angle, spin = _START_STDDEV * jax.random.normal(key, (4,), dtype)
    state = CartPole(position, velocity, math.pi + angle, spin)
    return state, state


def _step_dynamics(
    key: jax.Array, state: CartPole, force: jax.Array
) -> tuple[CartPole, CartPole, jax.Array, jax.Array]:
    """Lagrange's equations for a rod on a cart, by the semi-implicit Euler method."""
    del key
    position, velocity, angle, spin = state
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    force = jnp.clip(force, -MAX_FORCE, MAX_FORCE)
    net_force = force + POLE_MASS * sin * (POLE_LENGTH / 2 * spin**2 - 0.75 * GRAVITY * cos)
    acceleration = net_force / (CART_MASS + POLE_MASS * (1 - 0.75 * cos**2))
    height = (1 + cos) / 2
    # Without the last factor, most runs converge to a local optimum with a spinning pole.
    reward = height * (1 - 0.5 * (position / TRACK_END) ** 2) / (1 + (spin / 2) ** 2)

    velocity += TIME_STEP * acceleration
    spin += TIME_STEP * 1.5 * (GRAVITY * sin - acceleration * cos) / POLE_LENGTH
    state = CartPole(position + TIME_STEP * velocity, velocity, angle + TIME_STEP * spin, spin)
    return state, state, reward, jnp.abs(state.position) > TRACK_END


def _create_renderer() -> animation.Renderer:
    return animation.Renderer(lambda _, state: state, _draw_frames, TIME_STEP)


def _draw_frames(states: Sequence[CartPole], width: int) -> Iterator[Image.Image]:
    width *= animation.SUPERSAMPLING
    scale = width / (2 * (TRACK_END + POLE_LENGTH))  # in pixels per metre
    height = round(2.6 * POLE_LENGTH * scale)

    def draw_bar(canvas: Any, start: complex, end: complex, thickness: float, color: Any) -> None:
        ends = [(width / 2 + scale * x.real, height / 2 - scale * x.imag) for x in (start, end)]
        canvas.line(ends, color, math.ceil(scale * thickness))

    for state in states:
        image = Image.new("RGB", (width, height), animation.BACKGROUND_COLOR)
        canvas, cart = ImageDraw.Draw(image), float(state.position)
        tip = cart + POLE_LENGTH * complex(math.sin(state.angle), math.cos(state.angle))
        draw_bar(canvas, -TRACK_END, TRACK_END, 0.03, animation.SCENERY_COLOR)
        draw_bar(canvas, cart - 0.25, cart + 0.25, 0.25, animation.SCENERY_COLOR)
        draw_bar(canvas, cart, tip, 0.08, animation.BODY_COLOR)
        yield image
